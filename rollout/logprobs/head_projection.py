"""A linear LM head that is applied to many chunks, and accumulates their weight gradients in one matrix.

Autograd would allocate a gradient of the head's size for each chunk, and then add them up.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sharding.cpu.onednn_linear import add_weight_gradient, matmul, uses_onednn


class HeadProjection:
    """A replacement for the forward of the linear `layer`, for all the chunks of one forward pass."""

    def __init__(self, layer: nn.Linear) -> None:
        # The layer may hold another tensor by the time a chunk is recomputed, so this pass's weight is kept here.
        self.weight = layer.weight
        self.bias = layer.bias
        self.onednn = uses_onednn(layer)
        self.weight_gradient = _GradientSum()
        self._weight_link = _DeliverWeightGradient.apply(self.weight, self.weight_gradient)

    def __call__(self, hidden: Tensor) -> Tensor:
        """The logits [tokens, vocabulary] of one chunk's hidden states [tokens, hidden size]."""
        logits = _ProjectChunk.apply(hidden.to(self.weight.dtype), self._weight_link, self)
        return logits if self.bias is None else logits + self.bias


class _GradientSum:
    """The sum of the chunks' weight gradients so far: [vocabulary, hidden size], or None before the first."""

    value: Tensor | None = None


class _DeliverWeightGradient(torch.autograd.Function):
    """Passes the summed gradient to the weight.

    Its output is a dummy scalar that every chunk takes as an input, so autograd runs its backward after all of theirs.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gradient_sum: _GradientSum) -> Tensor:
        ctx.gradient_sum = gradient_sum
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        grad_weight = ctx.gradient_sum.value
        ctx.gradient_sum.value = None
        return grad_weight, None


class _ProjectChunk(torch.autograd.Function):
    """One chunk's matmul. Its backward adds the weight's gradient to the sum, and does not return it to autograd."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight_link: Tensor, projection: HeadProjection) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.projection = projection
        return matmul(hidden, projection.weight, projection.onednn)

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor, Tensor, None]:
        [hidden] = ctx.saved_tensors
        projection = ctx.projection
        gradient_sum = projection.weight_gradient
        if gradient_sum.value is None:
            gradient_sum.value = hidden.new_zeros(grad_logits.shape[1], hidden.shape[1])
        add_weight_gradient(gradient_sum.value, grad_logits, hidden, projection.onednn)
        grad_hidden = matmul(grad_logits, projection.weight.T, projection.onednn)
        return grad_hidden, grad_logits.new_zeros(()), None
