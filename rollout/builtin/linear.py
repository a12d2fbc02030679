"""Float32 linear layers for decoding on a CPU, where a few rows pass through every weight once for each token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.patching import replaced_forward
from sharding.models.products import is_plain, onednn_is_faster, product

THIN = range(4, 129)  # rows
TALL = 1024  # outputs, from which oneDNN's cost for a call pays where it is otherwise no faster


@contextmanager
def for_decoding(lm: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in filter(is_plain, lm.modules()):
            tall = torch.backends.mkldnn.is_available() and layer.out_features >= (0 if onednn_is_faster() else TALL)
            undo.enter_context(replaced_forward(layer, partial(_thin, layer, layer.forward, tall)))
        yield


def _thin(layer: nn.Linear, usual: Callable[[Tensor], Tensor], tall: bool, x: Tensor) -> Tensor:
    """A CPU's product first repacks one of its factors. With the two swapped, that is the rows and not the weights."""
    rows, weight = x.reshape(-1, x.shape[-1]), layer.weight
    if len(rows) not in THIN:
        return usual(x)
    output = (product(weight, rows) if tall else weight @ rows.T).T.unflatten(0, x.shape[:-1])
    return output if layer.bias is None else output.add_(layer.bias)
