"""Recording a decode step as a CUDA graph, so that it takes one launch instead of a thousand."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

MAX_STEPS_PER_WAIT = 16  # the most graph replays that are queued before the host waits for their tokens


def available(device: torch.device) -> bool:
    """Whether `device` has CUDA graphs."""
    return device.type == "cuda"


def padded_batch_size(sequences: int) -> int:
    """The batch size of the graph that decodes this many sequences: 8, 16, 32 or a multiple of 64.

    A graph has fixed shapes and takes time to record, so only a few sizes are used.
    """
    if sequences <= 64:
        return max(8, next_power_of_two(sequences))
    return 64 * math.ceil(sequences / 64)


def next_power_of_two(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One stream for all recordings on a device, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class CudaGraphRecorder:
    """Records CUDA graphs that share one memory pool, so a graph's output is valid only until the next replay."""

    def __init__(self) -> None:
        self._pool: Any = None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels that `step` launches, and return a function that replays them on the same memory."""
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(stream):
                if self._pool is None:
                    _warm_up(step)
                    torch.cuda.empty_cache()  # while recording, the allocator cannot free cached memory
                    self._pool = torch.cuda.graph_pool_handle()
                # Not torch.cuda.graph, which empties the cache for each graph. The mode is thread-local because NCCL's
                # threads make CUDA calls of their own.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _warm_up(step: Callable[[], Tensor]) -> None:
    """Run `step` twice before it is recorded.

    The first run does any lazy initialization, which must not be recorded. The second raises if the step waits for the
    device, which would break a recording.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
