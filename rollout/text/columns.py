"""Recognizing a data set's columns by their names, whatever their case and the spaces around them."""

from __future__ import annotations

import logging
from collections.abc import Collection
from itertools import islice

from sharding import UserError

log = logging.getLogger("policy_zoo")

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction")
DIALOGUE_COLUMNS = ("messages", "conversations", "conversation")  # a conversation, which may end with its answer
# Often meant to be part of the prompt.
_CONTEXT_COLUMNS = ("context", "body", "passage", "input", "system_prompt", "chat_history", "functions")
_MAX_LISTED_NAMES = 50


def list_names(names: Collection[str]) -> str:
    """The column `names` for a message. Of very many, only the first are listed."""
    listed = ", ".join(islice(names, _MAX_LISTED_NAMES))
    return listed if len(names) <= _MAX_LISTED_NAMES else f"{listed} and {len(names) - _MAX_LISTED_NAMES:,} more"


def matching_columns(names: Collection[str], wanted: Collection[str]) -> list[str]:
    """Those of the column `names` that match one of `wanted`, which are in lower case."""
    return [name for name in names if name.strip().lower() in wanted]


def find_column(names: Collection[str], wanted: str) -> str | None:
    """The first of the column `names` that matches `wanted`, which is in lower case, or None."""
    matches = matching_columns(names, [wanted])
    return matches[0] if matches else None


def is_dialogue_column(name: str) -> bool:
    """Whether a column of this name holds a conversation, whose last answer is not part of the prompt."""
    return name.strip().lower() in DIALOGUE_COLUMNS


def is_instruction_column(name: str) -> bool:
    """Whether this is the `instruction` of the Alpaca format, in which the column `input` completes the prompt."""
    return name.strip().lower() == "instruction"


def require_column(names: Collection[str], name: str, flag: str) -> None:
    """Raise UserError unless `name`, which the user gave as `flag`, identifies one of the column `names`."""
    if name not in names and len(matching_columns(names, [name.lower()])) != 1:
        raise UserError(f"There is no column {name!r} among: {list_names(names)}. Check {flag}.")


def find_prompt_column(names: Collection[str]) -> str | None:
    """The one of the column `names` that holds the prompt, or None. Raises UserError if several might."""
    if "prompt" in names:
        return "prompt"
    candidates = matching_columns(names, PROMPT_COLUMNS) or matching_columns(names, DIALOGUE_COLUMNS)
    if len(candidates) > 1:
        raise unclear_prompt_error(candidates)
    return candidates[0] if candidates else None


def find_input_columns(names: Collection[str], prompt_column: str) -> list[str]:
    """The `input` columns that go with an Alpaca `instruction`. Warns of other columns that look like context."""
    inputs = matching_columns(names, ["input"]) if is_instruction_column(prompt_column) else []
    unused = [name for name in matching_columns(names, _CONTEXT_COLUMNS) if name not in (prompt_column, *inputs)]
    for name in unused:
        log.warning("The column %r is not part of the prompt. If it should be, join the two first.", name)
    return inputs


def unclear_prompt_error(names: Collection[str]) -> UserError:
    """The error for data in which any of the column `names` might hold the prompt."""
    return UserError(
        f"Cannot tell which column holds the prompt among: {list_names(names)}. Name it with --prompt_column."
    )
