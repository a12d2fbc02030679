"""Splits as `datasets` writes them, such as `train[:5%]` or `train[:100]+test`."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from sharding import UserError

_BOUND = r"(?:-?\d[\d_]*%?)?"
_PART = re.compile(rf"([^\[\]]+?)(\[{_BOUND}:{_BOUND}\](?:\(\w+\))?)?")
_PLUS = re.compile(r"(?<=[^+])\+(?=[^+])")  # which leaves a split called `c++` whole


class SplitSlice(NamedTuple):
    """The split `name`, and the `bounds` that follow it, such as `[:5%]`. They are empty for the whole split."""

    name: str
    bounds: str

    def __str__(self) -> str:
        return self.name + self.bounds

    @property
    def rows_to_count(self) -> int | None:
        """How far the split has to be counted for `indices`, or None for all of it. `[:100]` needs no later row."""
        match = re.fullmatch(r"\[(\d*):(\d+)\]", self.bounds)
        return int(match[2]) if match and int(match[1] or 0) < int(match[2]) < sys.maxsize else None

    def indices(self, count: int) -> range:
        """Which of the split's `count` rows it has. `datasets` does the rounding, so that they are the same rows."""
        from datasets import ReadInstruction

        try:  # under a name of ours, as a folder's splits may have names that `datasets` refuses
            [absolute] = ReadInstruction.from_spec(f"rows{self.bounds}").to_absolute({"rows": count})
        except ValueError as error:
            raise UserError(f"The slice {self} cannot be taken: {str(error).rstrip('.')}. Change it.") from None
        return range(absolute.from_, absolute.to)


def parse_split(split: str) -> list[SplitSlice]:
    """The parts of `split`, between its `+` signs."""
    parts = []
    for text in _PLUS.split(split):
        match = _PART.fullmatch(re.sub(r"\s+(?=[^\[]*\])", "", text.strip()))
        if not match:
            raise UserError(
                f"The split {split!r} cannot be read. Write a slice as train[:100], train[10%:20%] or "
                "train[:50%]+test, with whole numbers."
            )
        parts.append(SplitSlice(match[1].strip(), match[2] or ""))
    return parts
