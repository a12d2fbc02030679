"""A row as it was read from its source, and the limits on a row's size and nesting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollout import MAX_ROW_CHARACTERS, MAX_ROW_DEPTH, BadRow, is_too_deep
from sharding import UserError

MAX_CHARACTERS = MAX_ROW_CHARACTERS


class RawRow(NamedTuple):
    """A row before any of its columns is interpreted.

    Attributes:
        where: Its location for error messages, such as `rows.csv, line 2`.
        columns: Its values by column name, as the source gave them.
        from_arrow: Whether the source is Arrow or Parquet, which pads objects with nulls.
    """

    where: str
    columns: dict[str, Any]
    from_arrow: bool = False


def too_large(where: str) -> UserError:
    """The error for the row at `where`, which is longer than `MAX_CHARACTERS`."""
    return UserError(f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters for a row. Remove it.")


def too_deep(where: str) -> BadRow:
    """The bad row at `where`, which is nested more deeply than `MAX_ROW_DEPTH`."""
    return BadRow(where, f"is nested more deeply than the limit of {MAX_ROW_DEPTH} levels.")


def to_raw_row(where: str, value: Any, from_arrow: bool = False) -> RawRow | BadRow:
    """The `value` that was read at `where` as a row, or a `BadRow` if it is no mapping or is nested too deeply."""
    if not isinstance(value, Mapping):
        return BadRow(where, f"is a {type(value).__name__}, but a row must be an object with named columns.")
    columns = {str(name): item for name, item in value.items()}
    return too_deep(where) if is_too_deep(columns) else RawRow(where, columns, from_arrow)
