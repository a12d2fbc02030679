"""CUDA graphs, by which a decode step is one launch instead of a thousand."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

MAX_STRIDE = 16  # decode steps between two waits for the device


def available(device: torch.device) -> bool:
    return device.type == "cuda"


def bucket(count: int) -> int:
    """A graph has fixed shapes and takes time to record, so rows are padded to one of a few sizes."""
    return max(8, 1 << (count - 1).bit_length()) if count <= 64 else 64 * math.ceil(count / 64)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class Recorder:
    """Records graphs that share their memory. So a graph's output holds only until the next replay of any of them."""

    def __init__(self) -> None:
        self._pool: Any = None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels that `step` launches. What is returned runs them again, on the same memory."""
        side = _side_stream(torch.cuda.current_device())
        side.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(side):
                if self._pool is None:
                    _warm_up(step)
                    torch.cuda.empty_cache()  # while recording, the allocator cannot give cached memory back
                    self._pool = torch.cuda.graph_pool_handle()
                # Not torch.cuda.graph, which empties the cache for each graph. NCCL has threads of its own.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(side)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _warm_up(step: Callable[[], Tensor]) -> None:
    """What is set up on first use must not be recorded. A wait for the device would break a recording, so it raises."""
    mode = torch.cuda.get_sync_debug_mode()
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
