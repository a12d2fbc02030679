"""Mixed precision: a forward pass sees every weight in its compute dtype, whatever dtype the weight is stored in.

Autocast alone does not give this. It leaves the residual stream in float32, and code that follows the dtype of its
weights or its input, as experts and 4-bit layers do, then stays in float32 too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_CHECKSUM_CHUNK = 1 << 22  # values summed at a time, as torch makes an int64 copy of what it sums


def weight_owners(root: nn.Module, outside: Collection[nn.Module] = ()) -> list[nn.Module]:
    """The modules under `root` that hold weights directly, skipping the modules in `outside` and all under them."""
    skipped: set[nn.Module] = set()
    for module in outside:
        skipped.update(module.modules())
    return [module for module in root.modules() if module._parameters and module not in skipped]


@contextmanager
def weights_as(owners: Iterable[Any], dtype: torch.dtype | None) -> Iterator[None]:
    """Make modules compute with cast copies of their weights within this block. Gradients reach the stored weights.

    Args:
        owners: The modules, as `weight_owners` returns them. A weight that several of them share is cast once.
        dtype: The dtype of the copies, or None to cast nothing.
    """
    if dtype is None:
        yield
        return
    casts: dict[Tensor, Tensor] = {}
    replaced = []
    try:
        for owner in owners:
            for name, weight in owner._parameters.items():
                if weight is None or weight.dtype == dtype or not weight.is_floating_point():
                    continue
                if weight not in casts:
                    casts[weight] = _cast_weight(weight, dtype)
                replaced.append((owner, name, weight))
                owner._parameters[name] = casts[weight]
        yield
    finally:
        for owner, name, weight in replaced:
            owner._parameters[name] = weight


def _cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype)
    if cast.requires_grad:
        return cast  # wrapping it in a Parameter would cut it off from the stored weight's gradient
    return nn.Parameter(cast, requires_grad=False)  # peft's LoRA on experts would register a plain tensor as a buffer


def checksum(values: Tensor) -> int:
    """The sum of the float32 bit patterns of `values`. It is the same in any order, and so in any layout."""
    chunks = values.detach().reshape(-1).split(_CHECKSUM_CHUNK)
    return int(sum(chunk.float().view(torch.int32).sum() for chunk in chunks))
