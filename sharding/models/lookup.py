"""An embedding whose backward pass adds to just the rows that it has read."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def add_rows_in_place(lm: Any) -> list[Any]:
    """Autograd would make a whole matrix for each micro-batch, and another for its sum with a tied head's gradient.

    No hook sees this gradient. Returns the modules for which `del module.forward` undoes it.
    """
    table = lm.get_input_embeddings()
    if type(table) is not nn.Embedding or table.max_norm or table.scale_grad_by_freq or "forward" in vars(table):
        return []
    table.forward = MethodType(_forward, table)  # type: ignore[method-assign]
    return [table]


def _forward(table: nn.Embedding, ids: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() and table.weight.requires_grad):
        return nn.Embedding.forward(table, ids)
    return _Lookup.apply(torch.empty(0, requires_grad=True), table, ids)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, table: nn.Embedding, ids: Tensor) -> Tensor:
        ctx.table, ctx.ids = table, ids.flatten()
        return nn.Embedding.forward(table, ids).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        weight, padding, rows = ctx.table.weight, ctx.table.padding_idx, gradient.flatten(0, -2)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.index_add_(0, ctx.ids, rows if padding is None else rows * (ctx.ids != padding)[:, None])
        return None, None, None
