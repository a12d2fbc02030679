"""An embedding whose backward pass adds in place to just the rows that it looked up."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward


def patch_embedding_gradient(lm: Any) -> list[ForwardPatch]:
    """Patch the input embedding of `lm`, if it is a plain one, and return the patches.

    Autograd would allocate a full (vocabulary, hidden) gradient for each micro-batch, and another for its sum with a
    tied head's gradient. The patch writes straight into `weight.grad`, so no gradient hook sees this gradient.
    """
    embedding = lm.get_input_embeddings()
    is_plain = type(embedding) is nn.Embedding and not embedding.max_norm and not embedding.scale_grad_by_freq
    if not is_plain or is_patched(embedding):
        return []
    return [patched_forward(embedding, MethodType(_embedding_forward, embedding))]


def _embedding_forward(embedding: nn.Embedding, ids: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() and embedding.weight.requires_grad):
        return nn.Embedding.forward(embedding, ids)
    # The weight is not an input of the function, and autograd calls `backward` only if some input needs a gradient.
    dummy_input = torch.empty(0, requires_grad=True)
    return _InPlaceGradientLookup.apply(dummy_input, embedding, ids)


class _InPlaceGradientLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dummy_input: Tensor, embedding: nn.Embedding, ids: Tensor) -> Tensor:
        ctx.embedding = embedding
        ctx.ids = ids.flatten()  # (tokens,)
        return nn.Embedding.forward(embedding, ids).detach()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[None, None, None]:
        weight = ctx.embedding.weight
        padding_id = ctx.embedding.padding_idx
        row_gradients = output_gradient.flatten(0, -2)  # (tokens, hidden)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if padding_id is not None:
            token_mask = (ctx.ids != padding_id)[:, None]  # (tokens, 1)
            row_gradients = row_gradients * token_mask
        weight.grad.index_add_(0, ctx.ids, row_gradients)
        return None, None, None
