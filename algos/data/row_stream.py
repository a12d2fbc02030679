"""The order in which a run draws its rows."""

from __future__ import annotations

import random
from collections.abc import Sequence

from rollout import Group


class RowStream:
    """The `rows`, epoch after epoch. With `shuffle`, each epoch has its own order, which follows from `seed`.

    Attributes:
        position: The rows drawn so far. Setting it is all that a resume needs.
    """

    def __init__(self, rows: Sequence[Group], seed: int, shuffle: bool) -> None:
        self.position = 0
        self._rows = rows
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order: Sequence[int] = range(len(rows))

    def take(self, count: int) -> list[Group]:
        """Draw the next `count` rows."""
        return [self._next() for _ in range(count)]

    def peek(self, count: int) -> list[Group]:
        """What `take(count)` will give next."""
        rows = self.take(count)
        self.position -= count
        return rows

    def _next(self) -> Group:
        size = len(self._rows)
        epoch, index = divmod(self.position, size)
        if self._shuffle and epoch != self._epoch:
            self._epoch = epoch
            self._order = random.Random(f"epoch {self._seed} {epoch}").sample(range(size), size)
        group = self._rows[self._order[index]]
        group.position = self.position
        self.position += 1
        return group
