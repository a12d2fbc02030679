"""The Placement interface."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn


class Piece(NamedTuple):
    """A run of a tensor's values, in the order of `flatten()`. It can be written to."""

    start: int
    values: Tensor


class Placement:
    """Where one model's weights are. This class is for a model that is whole in each rank; others override it."""

    split: ClassVar[bool] = False  # a rank holds a part of the weights, so a forward pass needs the other ranks

    def __init__(self, root: Callable[[Callable[[Any], Any]], Any]) -> None:
        self.root = root  # `root(work)` calls `work` on the Hugging Face model

    def whole(self, weight: nn.Parameter) -> Tensor:
        """The weight's values, for reading. Every rank asks at once."""
        return weight.detach()

    def whole_as(self, weight: nn.Parameter, dtype: torch.dtype) -> Tensor:
        """`whole` in `dtype`. A layout that gathers can cast first, and send less."""
        return self.whole(weight).to(dtype)

    def local(self, weight: nn.Parameter) -> Tensor:
        """This rank's own part of the weight, for writing."""
        return weight.detach()

    def start(self, weight: nn.Parameter) -> int:
        """Where that part begins in the flattened weight. It has to be one run of it, and may end in padding."""
        return 0

    def refresh(self) -> None:
        """The `local` parts have been written to. A layout that keeps bf16 copies of them makes these anew."""

    def release(self) -> None:
        """Drop whatever has been gathered or is on its way, after a pass with no backward, or one that raised."""

    def sampling(self, gather: bool) -> AbstractContextManager[object]:
        """A context without gradients in which each rank runs the model on inputs of its own.

        With `gather`, the passes must not involve other ranks. Without, every rank makes the same number of them.
        """
        return nullcontext()

    def close(self) -> None:
        """Let go of the model."""
