"""Mixed precision: a pass sees every weight in its compute dtype, whatever dtype the weight is stored in.

Autocast alone does not give this. It leaves the residual stream in float32, and code that follows the dtype of its
weights or its input, as experts and 4-bit layers do, then stays in float32 too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def weight_owners(root: nn.Module, outside: Collection[nn.Module] = ()) -> list[nn.Module]:
    """The modules under `root` that hold weights themselves, other than those under the modules in `outside`."""
    skipped = {module for top in outside for module in top.modules()}
    return [module for module in root.modules() if module._parameters and module not in skipped]


@contextmanager
def weights_as(owners: Iterable[Any], dtype: torch.dtype | None) -> Iterator[None]:
    """Within this, the modules compute with copies of their weights in `dtype`. Gradients reach the stored weights.

    A tied weight is cast once. With None, nothing is cast.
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
                    casts[weight] = _cast(weight, dtype)
                replaced.append((owner, name, weight))
                owner._parameters[name] = casts[weight]
        yield
    finally:
        for owner, name, weight in replaced:
            owner._parameters[name] = weight


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A Parameter where it can be one. peft's LoRA on experts would register a plain tensor as a buffer."""
    cast = weight.to(dtype)
    return cast if cast.requires_grad else nn.Parameter(cast, requires_grad=False)


def checksum(values: Tensor) -> int:
    """The sum of the float32 bit patterns, which is the same in any order and so in any layout."""
    parts = values.detach().reshape(-1).split(1 << 22)  # torch widens a copy before it sums
    return int(sum(part.float().view(torch.int32).sum() for part in parts))
