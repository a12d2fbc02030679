"""The order in which a run draws its rows."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from functools import partial

import torch

from rollout import Group

RowOrder = Callable[[int, int], Sequence[int]]  # from the number of rows and an epoch to that epoch's indices


class RowStream:
    """The `rows`, epoch after epoch.

    Args:
        rows: The data set.
        seed: Each epoch's order follows from it.
        shuffle: Without it, every epoch has the order of `rows`.
        order: Another way to shuffle, which has its own seed.
        epoch_rows: An epoch ends after so many rows, and the rest of its order is skipped. By default none is.

    Attributes:
        position: The rows drawn or skipped so far. Setting it is all that a resume needs.
    """

    def __init__(
        self,
        rows: Sequence[Group],
        seed: int,
        shuffle: bool,
        order: RowOrder | None = None,
        epoch_rows: int | None = None,
    ) -> None:
        self.position = 0
        self._rows = rows
        self._shuffle = shuffle
        self._order_of = order or partial(_default_order, seed)
        self._epoch_rows = epoch_rows or len(rows)
        self._epoch = -1
        self._order: Sequence[int] = range(len(rows))

    def take(self, count: int) -> list[Group]:
        """Draw the next `count` rows."""
        return [self._next() for _ in range(count)]

    def peek(self, count: int) -> list[Group]:
        """What `take(count)` will give next."""
        return self.rows_at(self.position, count)

    def rows_at(self, position: int, count: int) -> list[Group]:
        """What `take(count)` gives from `position`. The stream stays where it is."""
        present = self.position
        self.position = position
        rows = self.take(count)
        self.position = present
        return rows

    def skip(self, count: int) -> None:
        """Move on as `take(count)` does."""
        for _ in range(count):
            self._advance()

    def _advance(self) -> int:
        """Move past the next row, and return its position."""
        size = len(self._rows)
        if self.position % size >= self._epoch_rows:
            self.position += -self.position % size
        self.position += 1
        return self.position - 1

    def _next(self) -> Group:
        position = self._advance()
        epoch, index = divmod(position, len(self._rows))
        if self._shuffle and epoch != self._epoch:
            self._epoch = epoch
            self._order = self._order_of(len(self._rows), epoch)
        group = self._rows[self._order[index]]
        group.position = position
        return group


def _default_order(seed: int, size: int, epoch: int) -> list[int]:
    return random.Random(f"epoch {seed} {epoch}").sample(range(size), size)


class TrlOrder:
    """The `RowOrder` of TRL's trainers for `seed`.

    Those that sample, as `samples` says, draw every epoch from one generator. The others seed it anew in each epoch.
    """

    def __init__(self, seed: int, samples: bool) -> None:
        self._seed = seed
        self._samples = samples
        self._generator = torch.Generator().manual_seed(seed)
        self._epochs_drawn = 0

    def __call__(self, size: int, epoch: int) -> list[int]:
        if not self._samples:
            return torch.randperm(size, generator=self._generator.manual_seed(self._seed + epoch)).tolist()
        if epoch < self._epochs_drawn:
            self._generator.manual_seed(self._seed)
            self._epochs_drawn = 0
        for _ in range(self._epochs_drawn, epoch):
            torch.randperm(size, generator=self._generator)
        self._epochs_drawn = epoch + 1
        return torch.randperm(size, generator=self._generator).tolist()
