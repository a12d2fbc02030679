"""The ranks that split one micro-batch's tokens between them, and their differentiable collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.distributed.ranks import Ranks
from sharding.options import require_group_size


@cache
def _process_group(world: dist.ProcessGroup | None, size: int) -> dist.ProcessGroup:
    """`world` is only the cache's key: a new default group needs new subgroups."""
    own_group, _ = dist.new_subgroups(size)
    return own_group


@dataclass(frozen=True)
class SequenceParallelGroup:
    """This rank's group of `--sequence_parallel_size` consecutive ranks, which all get the same micro-batches.

    Attributes:
        size: The number of ranks in the group.
        rank: This rank's index in it.
        process_group: torch's group of those ranks.
    """

    size: int
    rank: int
    process_group: dist.ProcessGroup

    @classmethod
    def of(cls, ranks: Ranks, size: int) -> SequenceParallelGroup | None:
        """This rank's group of `size` among `ranks`, or None for a size of 1. Every rank calls it at once."""
        if size == 1:
            return None
        require_group_size("sequence_parallel_size", size, ranks.size)
        process_group = _process_group(dist.group.WORLD, size)
        ranks.apply_timeout(process_group)
        return cls(size, ranks.rank % size, process_group)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Exchange the `rows` of a tensor. The backward pass sends their gradients the other way.

        Args:
            rows: [sum of `sent`, ...]. The rows for each rank of the group in turn.
            sent: How many go to each rank.
            received: How many come from each rank. The result has them in that order.
        """
        return _AllToAll.apply(rows, list(sent), list(received), self.process_group)

    def all_gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """All ranks' `rows` in the order of the ranks, which have `counts` of them.

        Every rank has to compute the same loss from the result. The backward pass gives each rank the gradient of its
        own rows, so that the sum of the ranks' weight gradients is that of one such loss.
        """
        return _AllGather.apply(rows, list(counts), self)


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.way_back), None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], group: SequenceParallelGroup) -> Tensor:
        first_own = sum(counts[: group.rank])
        ctx.own_rows = slice(first_own, first_own + len(rows))
        # As an all-to-all, because gloo's all-gather needs the same number of rows from every rank.
        copies = torch.cat([rows] * group.size)
        return _exchange(copies, [len(rows)] * group.size, counts, group.process_group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.own_rows], None, None
