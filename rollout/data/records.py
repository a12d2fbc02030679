"""A row as it was read, and the limits on one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sharding import UserError

MAX_CHARACTERS = 16 << 20  # some four million tokens
MAX_DEPTH = 100


class Record(NamedTuple):
    where: str  # for messages
    columns: dict[str, Any]


class BadRow(UserError):
    """A fault in one row, which --skip_bad_rows drops. Readers yield it, so that they can go on."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)

    def __str__(self) -> str:
        return " ".join(self.args)


def too_large(where: str) -> UserError:
    return UserError(f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters for a row. Remove it.")


def too_deep(where: str) -> BadRow:
    return BadRow(where, f"is nested more deeply than the limit of {MAX_DEPTH} levels.")


def record(where: str, value: Any) -> Record | BadRow:
    if not isinstance(value, Mapping):
        return BadRow(where, f"is a {type(value).__name__}, but a row must be an object with named columns.")
    columns = {str(name): item for name, item in value.items()}
    level: list[Any] = [columns]
    for _ in range(MAX_DEPTH):
        items = (item for part in level for item in (part.values() if isinstance(part, dict) else part))
        if not (level := list({id(item): item for item in items if isinstance(item, dict | list)}.values())):
            return Record(where, columns)
    return too_deep(where)
