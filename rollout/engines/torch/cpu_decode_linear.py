"""Faster float32 linear layers for decoding on a CPU, where each step multiplies every weight by only a few rows.

A CPU's matmul first repacks one of its two operands. `x @ weight.T` repacks the large weight in every step, whereas
`(weight @ x.T).T` repacks the few rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sharding.cpu.onednn_linear import is_plain_linear, onednn_is_faster, onednn_matmul
from sharding.models.forward_patch import patched_forward

SWAPPED_BATCH_SIZES = range(4, 129)  # the numbers of rows for which the operands are swapped
# On a CPU where oneDNN is not faster in general, its overhead for each call pays off from this many outputs.
MIN_ONEDNN_OUTPUTS = 1024


@contextmanager
def swapped_linear_layers(lm: Any) -> Iterator[None]:
    """Within this context, the plain linear layers of `lm` swap their matmul's operands for small batches."""
    with ExitStack() as patches:
        for layer in filter(is_plain_linear, lm.modules()):
            forward = partial(_swapped_linear, layer, layer.forward, _should_use_onednn(layer))
            patches.enter_context(patched_forward(layer, forward))
        yield


def _should_use_onednn(layer: nn.Linear) -> bool:
    return torch.backends.mkldnn.is_available() and (onednn_is_faster() or layer.out_features >= MIN_ONEDNN_OUTPUTS)


def _swapped_linear(
    layer: nn.Linear, original_forward: Callable[[Tensor], Tensor], use_onednn: bool, hidden: Tensor
) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])  # [rows, inputs]
    if len(rows) not in SWAPPED_BATCH_SIZES:
        return original_forward(hidden)
    transposed = onednn_matmul(layer.weight, rows) if use_onednn else layer.weight @ rows.T  # [outputs, rows]
    output = transposed.T.unflatten(0, hidden.shape[:-1])
    return output if layer.bias is None else output.add_(layer.bias)
