"""A linear head that is applied to many chunks, and adds their weight gradients into one matrix.

Autograd would make a matrix of the head's size for each chunk, and then add them up.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sharding.models.products import add_weight_gradient, matmul, uses_onednn


class Projection:
    """Stands in for the layer's forward during one pass."""

    def __init__(self, layer: nn.Linear) -> None:
        self.weight = layer.weight  # as this pass has it, which a recomputation would not find on the layer
        self.bias = layer.bias
        self.onednn = uses_onednn(layer)
        self.gradient = _Sum()
        self._link = _HandOver.apply(self.weight, self.gradient)

    def __call__(self, hidden: Tensor) -> Tensor:
        """From [tokens, width] to [tokens, vocabulary]."""
        logits = _Project.apply(hidden.to(self.weight.dtype), self._link, self)
        return logits if self.bias is None else logits + self.bias


class _Sum:
    value: Tensor | None = None


class _HandOver(torch.autograd.Function):
    """Every chunk depends on its output. So its backward comes after theirs, and gives the weight their sum."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gradient: _Sum) -> Tensor:
        ctx.gradient = gradient
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        total = ctx.gradient.value
        ctx.gradient.value = None
        return total, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, link: Tensor, projection: Projection) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.projection = projection
        return matmul(hidden, projection.weight, projection.onednn)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        [hidden] = ctx.saved_tensors
        projection = ctx.projection
        total = projection.gradient
        if total.value is None:
            total.value = hidden.new_zeros(gradient.shape[1], hidden.shape[1])
        add_weight_gradient(total.value, gradient, hidden, projection.onednn)
        return matmul(gradient, projection.weight.T, projection.onednn), gradient.new_zeros(()), None
