"""Keeping a frozen model in host memory between uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class _OffloadedStorage(NamedTuple):
    device_storage: torch.UntypedStorage  # resized to 0 bytes while the model is offloaded
    host_bytes: Tensor


class HostOffload:
    """Holds a rank's shards in pinned host memory, and gives them device memory only within `on_device`.

    It frees the storage under the tensors and leaves the tensors themselves in place, so it works under any Sharder.

    Args:
        parts: This rank's shards of the model's weights, by name.
        device: The device that they are on.

    Attributes:
        parts: The host's copies of the shards. What is written to them reaches the device at the next `on_device`.
    """

    def __init__(self, parts: Mapping[str, Tensor], device: torch.device) -> None:
        self.parts = dict(parts)
        self._storages: dict[int, _OffloadedStorage] = {}  # by address, as several shards may share one storage
        self._depth = 0  # of nested `on_device` blocks
        for name, shard in parts.items():
            # A shard on another device is offloaded already, and one that cannot be resized is mapped from its file.
            if shard.device == device and shard.untyped_storage().resizable():
                self.parts[name] = self._copy_to_host(shard)
        self._free_device_memory()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Keep the shards on the device within this block. Blocks can be nested, so that many passes share one copy."""
        self._depth += 1
        try:
            if self._depth == 1:
                self._copy_to_device()
            yield
        finally:
            self._depth -= 1
            if self._depth == 0:
                self._free_device_memory()

    def _copy_to_host(self, shard: Tensor) -> Tensor:
        """Copy the shard's storage to the host, unless that is done, and return the shard as a view of the copy."""
        storage = shard.untyped_storage()
        address = storage.data_ptr()
        if address not in self._storages:
            host_bytes = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=shard.is_cuda)
            host_bytes.untyped_storage().copy_(storage)
            self._storages[address] = _OffloadedStorage(storage, host_bytes)
        host_storage = self._storages[address].host_bytes.untyped_storage()
        view = torch.empty(0, dtype=shard.dtype)
        return view.set_(host_storage, shard.storage_offset(), shard.shape, shard.stride())

    def _copy_to_device(self) -> None:
        for device_storage, host_bytes in self._storages.values():
            device_storage.resize_(len(host_bytes))
            device_storage.copy_(host_bytes.untyped_storage(), non_blocking=True)

    def _free_device_memory(self) -> None:
        for device_storage, _ in self._storages.values():
            device_storage.resize_(0)
