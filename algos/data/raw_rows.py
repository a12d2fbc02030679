"""A row as it was read from its source, and the limits on a row's size and nesting."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollout import MAX_ROW_CHARACTERS, BadRow
from sharding import UserError

MAX_CHARACTERS = MAX_ROW_CHARACTERS
MAX_DEPTH = 100


class RawRow(NamedTuple):
    """A row before any of its columns is interpreted.

    Attributes:
        where: Its location for error messages, such as `rows.csv, line 2`.
        columns: Its values by column name, as the source gave them.
    """

    where: str
    columns: dict[str, Any]


def too_large(where: str) -> UserError:
    """The error for the row at `where`, which is longer than `MAX_CHARACTERS`."""
    return UserError(f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters for a row. Remove it.")


def too_deep(where: str) -> BadRow:
    """The bad row at `where`, which is nested more deeply than `MAX_DEPTH`."""
    return BadRow(where, f"is nested more deeply than the limit of {MAX_DEPTH} levels.")


def to_raw_row(where: str, value: Any) -> RawRow | BadRow:
    """The `value` that was read at `where` as a row, or a `BadRow` if it is no mapping or is nested too deeply."""
    if not isinstance(value, Mapping):
        return BadRow(where, f"is a {type(value).__name__}, but a row must be an object with named columns.")
    columns = {str(name): item for name, item in value.items()}
    return too_deep(where) if _is_too_deep(columns) else RawRow(where, columns)


def _is_too_deep(columns: dict[str, Any]) -> bool:
    """Walks the dicts and lists one level at a time, as recursion could overflow the stack."""
    level: list[Any] = [columns]
    for _ in range(MAX_DEPTH):
        children = {}  # by id, so that an object that is referred to many times is visited once
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            for item in items:
                if isinstance(item, dict | list):
                    children[id(item)] = item
        if not children:
            return False
        level = list(children.values())
    return True
