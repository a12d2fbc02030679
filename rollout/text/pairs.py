"""Preference pairs whose prompt or answers have no columns of their own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rollout.groups import Text
from rollout.text.columns import is_dialogue_column
from rollout.text.messages import Messages, without_last_answer
from rollout.text.template_text import common_prefix_length

if TYPE_CHECKING:
    from rollout.text.rows import Row


def fill_in_pair(row: Row, columns: Sequence[str]) -> list[Any]:
    """The raw values of the answer `columns` in `row`. Where `chosen` is missing, ms-swift's forms are tried.

    Those give the worse answer as `rejected_response` or `rejected_messages`. The better one is the last turn of the
    conversation, or is in `response`.
    """
    values = [row.get(column) for column in columns]
    if len(columns) != 2 or columns[0] != "chosen" or values[0] is not None:
        return values
    rejected = values[1]
    if rejected is None and columns[1] == "rejected":
        rejected = _first_given(row, "rejected_response", "rejected_messages")
    if rejected is None:
        return values

    chosen = _first_given(row, "chosen_response", "response")
    if chosen is None and row.layout.prompt and is_dialogue_column(row.layout.prompt):
        dialogue = row.text(row.layout.prompt)
        if isinstance(dialogue, list):
            is_whole_dialogue = rejected is row.get("rejected_messages")
            chosen = dialogue if is_whole_dialogue else dialogue[len(without_last_answer(dialogue)) :]
    return [chosen, rejected]


def split_dialogues(dialogues: list[Messages]) -> tuple[Messages, list[Text]]:
    """The turns that `dialogues` share, and the rest of each. There are none if a rest is not an answer."""
    shared_turns = common_prefix_length(*[dialogue[:-1] for dialogue in dialogues])
    prompt = without_last_answer(dialogues[0][:shared_turns])
    answers = [dialogue[len(prompt) :] for dialogue in dialogues]
    if not all(answer[0]["role"] == answer[-1]["role"] == "assistant" for answer in answers):
        return [], []
    return prompt, list(answers)


def split_texts(texts: list[str]) -> tuple[str, list[str]]:
    """The prefix that `texts` share, which may be empty, and the rest of each."""
    prefix = texts[0][: common_prefix_length(*texts)]
    # The prompt ends with the last "Assistant:" header if the text has one, and otherwise before the last space.
    match = re.match(r".*\n\nAssistant:|.*\S(?=\s)", prefix, re.DOTALL)
    prompt = match[0] if match else ""
    return prompt, [text[len(prompt) :] for text in texts]


def _first_given(row: Row, *columns: str) -> Any:
    return next((value for value in map(row.get, columns) if value is not None), None)
