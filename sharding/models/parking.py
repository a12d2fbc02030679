"""Keeping a frozen model on the host between uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class Parking:
    """Holds a rank's shards in pinned host memory, and gives them device memory only within `on_device`.

    It frees the storage under the tensors and leaves the tensors themselves, so it works under any Sharder.
    """

    def __init__(self, parts: Mapping[str, Tensor], device: torch.device) -> None:
        self.parts = dict(parts)  # the host's copies, which can be written to
        self._storages: dict[int, tuple[torch.UntypedStorage, Tensor]] = {}  # the device's storage and the host's bytes
        self._users = 0
        for name, part in parts.items():
            storage = part.untyped_storage()
            if part.device != device or not storage.resizable():  # offloaded already, or mapped from its file
                continue
            if storage.data_ptr() not in self._storages:  # several shards may lie in one buffer
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=device.type == "cuda")
                copy.untyped_storage().copy_(storage)
                self._storages[storage.data_ptr()] = (storage, copy)
            host = self._storages[storage.data_ptr()][1].untyped_storage()
            view = torch.empty(0, dtype=part.dtype)
            self.parts[name] = view.set_(host, part.storage_offset(), part.shape, part.stride())
        self._free()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """It can be nested, so that many passes share one copy."""
        self._users += 1
        try:
            if self._users == 1:
                self._fill()
            yield
        finally:
            self._users -= 1
            if self._users == 0:
                self._free()

    def _fill(self) -> None:
        for storage, copy in self._storages.values():
            storage.resize_(len(copy))
            storage.copy_(copy.untyped_storage(), non_blocking=True)

    def _free(self) -> None:
        for storage, _ in self._storages.values():
            storage.resize_(0)
