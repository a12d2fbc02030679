"""The Placement interface: how to reach the weights of a model that a Sharder has laid out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn


class Piece(NamedTuple):
    """A shard of a tensor: one contiguous range of the flattened tensor.

    Attributes:
        start: The index in the flattened tensor at which the shard begins.
        values: The shard itself, in any shape. It is not a copy, so it can be written to.
    """

    start: int
    values: Tensor


class Placement:
    """Where one model's weights are, and how to read and write them.

    This class serves a model that is unsharded in every rank. A Sharder that shards weights subclasses it.

    Args:
        root: Runs a forward pass: `root(work)` calls `work` on the Hugging Face model. It is `UnshardedModel.root`, or
            the back end's wrapper around that.

    Attributes:
        split: Whether the weights are sharded, so that a forward pass needs the other ranks.
    """

    split: ClassVar[bool] = False

    def __init__(self, root: Callable[[Callable[[Any], Any]], Any]) -> None:
        self.root = root

    def whole(self, weight: nn.Parameter) -> Tensor:
        """The unsharded values of `weight`, only for reading. Every rank calls this at once."""
        return weight.detach()

    def whole_as(self, weight: nn.Parameter, dtype: torch.dtype) -> Tensor:
        """The unsharded values of `weight` in `dtype`. A subclass can cast before it gathers, and so send less."""
        return self.whole(weight).to(dtype)

    def local(self, weight: nn.Parameter) -> Tensor:
        """This rank's shard of `weight`, which can be written to."""
        return weight.detach()

    def start(self, weight: nn.Parameter) -> int:
        """The index in the flattened `weight` at which this rank's shard begins.

        The shard has to be one contiguous range of the flattened weight, and may end in padding.
        """
        return 0

    def refresh(self) -> None:
        """Called after the `local` shards have been written to. A layout that keeps bf16 copies updates them here."""

    def release(self) -> None:
        """Free all gathered or prefetched weights. Called after a forward pass that has no backward, or that raised."""

    def sampling(self, gather: bool) -> AbstractContextManager[object]:
        """A context for generation, in which each rank runs the model on inputs of its own, without gradients.

        Args:
            gather: If true, the forward passes must not involve other ranks. If false, they may, and every rank makes
                the same number of them.
        """
        return nullcontext()

    def close(self) -> None:
        """Release whatever the back end holds for this model. It must not involve other ranks."""
