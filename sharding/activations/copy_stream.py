"""Copies between a device and pinned host memory, on a side stream. On a CPU, torch's streams and events do nothing.

Device memory is always allocated on the compute stream, and is freed only once that stream has been ordered after the
copies. So the allocator can reuse it at once. With `Tensor.record_stream` it would have to wait until the device has
caught up with the host, and the peak memory would depend on timing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

# torch rounds a pinned allocation up to a power of two, and reuses it only for that size. Pages of one size waste
# little, and serve micro-batches of any length.
PAGE_BYTES = 1 << 23

Copy = tuple[Tensor, Tensor]  # the destination and the source


def as_bytes(storage: UntypedStorage) -> Tensor:
    """All of `storage` as a flat tensor, [bytes]."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_page(like: Tensor) -> Tensor:
    """Host memory for a copy of the bytes `like`. torch does not reuse pinned memory while a copy of it is queued."""
    return torch.empty(len(like), dtype=torch.uint8, device="cpu", pin_memory=like.is_cuda)


class CopyStream:
    """The side stream of the current device."""

    def __init__(self, device: torch.device) -> None:
        self._backend: Any = torch.get_device_module(device)
        self._stream = self._backend.Stream()

    def start(self, copies: list[Copy]) -> Transfer:
        """Queue `copies`, to run beside whatever the compute stream is given from now on."""
        compute_stream = self._backend.current_stream()
        # Kernels that are queued may yet write a source, or use the memory that a destination has just been given.
        self._stream.wait_stream(compute_stream)
        with self._backend.stream(self._stream):
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
        done = self._backend.Event()
        done.record(self._stream)
        return Transfer(copies, done, compute_stream)


class Transfer:
    """Copies that are in flight. It keeps their memory allocated until `wait`."""

    def __init__(self, copies: list[Copy], done: Any, compute_stream: Any) -> None:
        self._copies = copies
        self._done = done
        self._compute_stream = compute_stream

    def wait(self, block_host: bool = False) -> None:
        """Order the compute stream after the copies. With `block_host`, this thread waits for them too."""
        if not self._copies:
            return
        if block_host:
            self._done.synchronize()
        self._done.wait(self._compute_stream)
        self._copies = []

    def __del__(self) -> None:
        self.wait()  # a graph can be dropped without a backward pass
