"""A prompt's keys and values, kept for the micro-batches of its completions, and the sum of their gradients.

The completions depend on the prompt only through these. So one backward pass through the prompt, with that sum added
at each layer, gives what a backward pass for each micro-batch would (arXiv 2606.01143).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharding import UserError


@dataclass
class _KeptStates:
    """One layer's keys or values, [1, heads, tokens, dim], and the float32 sum of their gradients so far."""

    states: Tensor | None
    gradient: Tensor | None = None

    def states_in_use(self) -> Tensor:
        """`states`. Once they are freed, a gradient would come too late for the prompt's backward pass."""
        if self.states is None:
            raise UserError("With keep_prompts, give each micro-batch its backward pass before you score the next.")
        return self.states


class PromptCache:
    """What one model has computed for the first `length` tokens of a prompt.

    `record` and `prepend` are hooks on a layer's keys and values, [1, heads, tokens, dim]. Layers are told apart by
    their attention module and not by counting, as gradient checkpointing runs them again in reverse order.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self._layers: dict[nn.Module, tuple[_KeptStates, _KeptStates]] = {}

    def record(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """In the prompt's pass: keep the keys and values. Its backward pass adds the gradients that they have got."""
        if module not in self._layers:
            # A copy, as they can be views of a tensor that also holds the queries.
            self._layers[module] = (_KeptStates(key.detach().clone()), _KeptStates(value.detach().clone()))
        kept_key, kept_value = self._layers[module]
        return _AddKeptGradient.apply(key, kept_key), _AddKeptGradient.apply(value, kept_value)

    def prepend(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """In a pass of completions: put the kept keys and values before their own."""
        kept_key, kept_value = self._layers[module]
        return _PrependKept.apply(key, kept_key), _PrependKept.apply(value, kept_value)

    def free_states(self) -> None:
        """Free the keys and values after the last completions. Their gradients stay for the prompt's backward pass."""
        for kept_key, kept_value in self._layers.values():
            kept_key.states = None
            kept_value.states = None


class _PrependKept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, kept: _KeptStates) -> Tensor:
        ctx.kept = kept
        return torch.cat([kept.states_in_use(), states], dim=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        kept_length = ctx.kept.states_in_use().shape[2]
        kept_gradient = gradient[:, :, :kept_length]
        if ctx.kept.gradient is None:
            ctx.kept.gradient = kept_gradient.to(torch.float32, copy=True)
        else:
            ctx.kept.gradient += kept_gradient
        return gradient[:, :, kept_length:], None


class _AddKeptGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, kept: _KeptStates) -> Tensor:
        ctx.kept = kept
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        kept_gradient = ctx.kept.gradient
        ctx.kept.gradient = None
        if kept_gradient is None:
            return gradient, None
        return kept_gradient.add_(gradient).to(gradient.dtype), None
