"""What a reward is given: a row's completions, the progress of the run, and both as TRL's keyword arguments."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

InputFormat = Literal["auto", "text", "messages"]

# In the config of a reward model that was trained here: its `--prompt_format`, so that it is given text in that form.
TRAINED_PROMPT_FORMAT = "policy_zoo_prompt_format"


@dataclass(frozen=True)
class RewardInput:
    """One row of the data set with its completions, ready to be scored.

    Attributes:
        prompt: The row's prompt, as text or as a list of chat messages.
        columns: The row's columns by name, such as `answer`. A reward function gets each as a keyword argument.
        texts: The text of each completion.
        ids: The token ids of each completion, in the order of `texts`.
        where: The row's location for error messages, such as `rows.csv, line 2`.
    """

    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    where: str = "a row"


@dataclass(frozen=True)
class TrainingProgress:
    """How far the run has come. A reward function gets it as `trainer_state`, with the field names that TRL has.

    Attributes:
        global_step: The number of optimizer steps that are done.
        max_steps: The number of optimizer steps in the full run.
        epoch: The number of passes over the training rows that are done, with a fraction for the current one.
    """

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


def trl_keywords(
    batch: Sequence[RewardInput],
    columns: Collection[str],
    progress: TrainingProgress,
    input_format: InputFormat = "auto",
) -> dict[str, Any]:
    """The keyword arguments with which TRL would call a reward function on `batch`.

    Each one but `trainer_state` is a list with an entry for each completion. Every entry is a copy of its own, so
    the function may change one without changing another.

    Args:
        batch: The rows to score.
        columns: Columns to pass even if no row in `batch` has them. A row that lacks a column gives None.
        progress: What to pass as `trainer_state`.
        input_format: The form of `prompts` and `completions`. With `auto`, it is that of each row's prompt.
    """
    batch = [replace(row, prompt=_prompt_as(input_format, row.prompt)) for row in batch]
    row_of_completion = [row for row in batch for _ in row.texts]
    names = set(columns).union(*(row.columns for row in batch)) - {"prompt"}

    keywords: dict[str, Any] = {}
    for name in sorted(names):
        keywords[name] = [copy.deepcopy(row.columns.get(name)) for row in row_of_completion]
    keywords["prompts"] = [copy.deepcopy(row.prompt) for row in row_of_completion]
    keywords["completions"] = [_in_prompts_form(row, text) for row in batch for text in row.texts]
    keywords["completion_ids"] = [list(ids) for row in batch for ids in row.ids]
    keywords["trainer_state"] = progress
    return keywords


def input_format_advice(error: BaseException, completions: Sequence[Any]) -> str:
    """A line to add to a reward's traceback, if `error` may come from expecting `completions` in the other form."""
    if not isinstance(error, TypeError | AttributeError | IndexError):
        return ""
    if any(isinstance(completion, str) for completion in completions) and re.search(r"\bstr(ing)?\b", str(error)):
        given, other = "text", "messages"
    elif any(isinstance(completion, list) for completion in completions) and re.search(r"'list'|\"list\"", str(error)):
        given, other = "messages", "text"
    else:
        return ""
    return f"\nIt got prompts and completions as {given}. If it expects {other}, give --reward_input_format {other}."


def _prompt_as(input_format: InputFormat, prompt: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if input_format == "messages" else prompt
    return "\n\n".join(message["content"] for message in prompt) if input_format == "text" else prompt


def _in_prompts_form(row: RewardInput, text: str) -> str | list[dict[str, str]]:
    """A completion is plain text after a plain-text prompt, and one assistant message after a chat."""
    if isinstance(row.prompt, str):
        return text
    return [{"role": "assistant", "content": text}]
