"""The decoder for a GPU: a token is one launch of a CUDA graph, and the host does not wait for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rollout.builtin.shared import SharedPrompt


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record the kernels that `step` launches. What is returned runs them again, on the same memory."""
    side, mode = _side_stream(torch.cuda.current_device()), torch.cuda.get_sync_debug_mode()
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            step()  # whatever is set up on first use must not be recorded
            torch.cuda.set_sync_debug_mode("error")  # a wait for the device raises here, and would break a recording
            step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # NCCL has threads of its own
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class Replayed(SharedPrompt):
    """No shape changes and no Python value matters from one token to the next, so a finished row idles in its place."""

    description = "one cache for each prompt, shared by its samples, and a CUDA graph for each token"
    stride = 16

    def begin(self, owners: list[int], max_tokens: int) -> Tensor:
        logits = super().begin(owners, max_tokens)
        for layer in self.keys + self.values:
            layer.zero_()  # all of it is read, and a mask does not hide NaN
        self.length = max_tokens
        self.live = torch.arange(len(owners), device=logits.device)
        self.tokens = torch.zeros_like(self.live)
        self.slot = self.live.new_zeros(1)  # where in its cache each row's next token goes
        self.positions = self.prompt_lengths[self.owners]
        self.replay = capture(lambda: self._step(self.tokens))
        return logits

    def keep(self, rows: Tensor) -> None:
        self.live = self.live[rows]

    def advance(self, tokens: Tensor) -> Tensor:
        self.tokens.index_copy_(0, self.live, tokens)
        logits = self.replay()[self.live]
        self.slot += 1
        self.positions.index_add_(0, self.live, torch.ones_like(tokens))  # an idle row must stay within the context
        return logits

    def _store(self, cache: Tensor, new: Tensor) -> None:
        cache.index_copy_(2, self.slot, new)
