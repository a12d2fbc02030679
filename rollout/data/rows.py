"""Finding the prompt and other texts among a row's columns."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout.data.files import Record
from rollout.groups import Text
from sharding import UserError

log = logging.getLogger("policy_zoo")

_PROMPT_NAMES = ("prompt", "question", "problem", "instruction")


class DropRow(Exception):
    """Raised while encoding a row that cannot be trained on. Rows are counted by this message."""


@dataclass(frozen=True)
class Row:
    where: str
    columns: dict[str, Any]
    prompt_column: str

    @property
    def prompt(self) -> Text:
        """The prompt column. An Alpaca `input` follows its `instruction` after a blank line."""
        prompt = self.text(self.prompt_column)
        extra = self._get("input") if self.prompt_column.lower() == "instruction" else None
        return f"{prompt}\n\n{extra}" if isinstance(prompt, str) and extra not in (None, "") else prompt

    def text(self, column: str) -> Text:
        """A column that has to hold text or chat messages."""
        value = self._get(column)
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            raise UserError(
                f"{self.where} has no {column!r}, or it is empty. Mend or remove the row. "
                f"Its columns are: {', '.join(map(str, self.columns))}."
            )
        is_chat = isinstance(value, list) and all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in value)
        if not is_chat and not isinstance(value, str):
            raise UserError(
                f"{self.where}: {column!r} is {reprlib.repr(value)}. "
                'It must be text, or a list of messages that each have "role" and "content".'
            )
        return value

    def _get(self, column: str) -> Any:
        if column in self.columns:
            return self.columns[column]
        return next((value for name, value in self.columns.items() if str(name).lower() == column), None)


def find_prompts(records: Sequence[Record], column: str | None) -> list[Row]:
    """Rows whose prompt is in `column`, or else in the one column that is named like a prompt."""
    names = list(dict.fromkeys(name for record in records for name in record.columns))
    if column is None:
        found = ["prompt"] if "prompt" in names else [name for name in names if str(name).lower() in _PROMPT_NAMES]
        if len(found) != 1:
            raise UserError(
                f"Cannot tell which column holds the prompt among: {', '.join(map(str, found or names))}. "
                "Name it with --prompt_column."
            )
        if (column := found[0]) != "prompt":
            with_input = column.lower() == "instruction" and "input" in (str(name).lower() for name in names)
            log.info("Prompts come from the column %r%s.", column, ", followed by 'input'" if with_input else "")
    return [Row(record.where, record.columns, column) for record in records]
