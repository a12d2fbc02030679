"""Taking rows from a stream a few at a time, so that the memory they hold is bounded however long each one is."""

from __future__ import annotations

from typing import Any

from algos.data.raw_rows import RawRow
from algos.data.sources import RawRows
from rollout import BadRow

_CHARACTERS_OF_A_VALUE = 64  # what a Python object costs beside any text in it


def take_rows(rows: RawRows, max_rows: int, max_characters: int) -> list[RawRow | BadRow]:
    """The next `max_rows` of `rows`, or fewer once they have more than `max_characters` together."""
    taken = []
    characters = 0
    for row in rows:
        taken.append(row)
        if isinstance(row, RawRow):
            characters += _count_characters(row.columns, max_characters)
        if len(taken) == max_rows or characters > max_characters:
            break
    return taken


def _count_characters(columns: dict[str, Any], limit: int) -> int:
    """Roughly the size of a row. Counting ends at `limit`."""
    characters = 0
    pending: list[Any] = list(columns.values())
    while pending and characters <= limit:
        value = pending.pop()
        characters += _CHARACTERS_OF_A_VALUE
        if isinstance(value, str | bytes):
            characters += len(value)
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return characters
