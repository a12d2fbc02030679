"""The data set `seeds:N`, for an environment that makes its own tasks. Each row has only a `seed`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from algos.data.raw_rows import RawRow
from sharding import UserError

DEFAULT_SEEDS = "seeds:10000"
_PREFIX = "seeds:"
_RANGE = re.compile(r"(?:([0-9]{1,18}):)?([0-9]{1,18})")


def names_seeds(source: str) -> bool:
    return source.startswith(_PREFIX)


def read_seeds(source: str) -> Iterator[RawRow]:
    """The rows of `seeds:STOP` or `seeds:START:STOP`, as Python's `range` counts."""
    match = _RANGE.fullmatch(source.removeprefix(_PREFIX))
    seeds = range(int(match[1] or 0), int(match[2])) if match else None
    if not seeds:
        raise UserError(f"{source!r} is no range of seeds. Give seeds:COUNT or seeds:START:STOP, such as seeds:1000.")
    return (RawRow(f"seed {seed}", {"seed": seed}) for seed in seeds)
