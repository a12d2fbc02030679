"""Rows that show the model what to write: a prompt with its answer, a conversation, or a text."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from rollout.groups import Completion, Text
from rollout.text.columns import DIALOGUE_COLUMNS, is_dialogue_column, list_names, unclear_prompt_error
from rollout.text.encoder import Encoder
from rollout.text.messages import Messages, to_messages
from rollout.text.rows import BadRow, Row

_TEXT_COLUMN = "text"
# In order of preference: a worked solution teaches more than its final answer.
_ANSWER_COLUMNS = ("completion", "response", "output", "solution", "answer")


@dataclass(frozen=True)
class Demonstration:
    """What one row shows the model. `read` finds it among the row's columns.

    Attributes:
        form: `completion` for a prompt with its answer, `conversation`, or `text`.
        prompt: The prompt, a conversation's turns before its first answer, or the whole of a text.
        answer: The answer, or the rest of a conversation. A text has none.
    """

    form: Literal["completion", "conversation", "text"]
    prompt: Text
    answer: Text = ""

    @classmethod
    def read(cls, row: Row, completion_column: str | None = None, text_column: str = _TEXT_COLUMN) -> Demonstration:
        """The demonstration in `row`. Raises BadRow if it has none.

        A column that is named wins. Then come TRL's forms, in its order: a prompt with a `completion`, a conversation,
        and a `text`. Last is a prompt with an answer under another usual name, such as Alpaca's `output`.

        Args:
            row: If it could be read in several ways, its `notes` say which was taken.
            completion_column: The answer's column, or None to find it by its name.
            text_column: The column of a whole text or conversation.
        """
        if completion_column or row.layout.answer:
            return _prompt_and_answer(row, completion_column or "answer")
        if text_column != _TEXT_COLUMN:
            return _whole_column(row, text_column)

        prompt_column = row.layout.prompt
        answer_columns = _given(row, _ANSWER_COLUMNS) if prompt_column else []
        if "completion" in answer_columns:
            return _prompt_and_answer(row, "completion")
        if prompt_column and is_dialogue_column(prompt_column) and row.get(prompt_column) is not None:
            return _whole_column(row, prompt_column)
        whole_columns = _given(row, (*DIALOGUE_COLUMNS, _TEXT_COLUMN))
        if whole_columns:
            _note_the_choice(row, whole_columns[0], answer_columns)
            return _whole_column(row, whole_columns[0])
        if answer_columns:
            _note_the_choice(row, answer_columns[0], answer_columns[1:])
            return _prompt_and_answer(row, answer_columns[0])
        raise BadRow(
            row.where,
            f"has no conversation, no text, and no prompt with an answer. Its columns are: {list_names(row.columns)}. "
            "Name them with --prompt_column and --completion_column, or with --dataset_text_field.",
        )

    def from_first_answer(self) -> Demonstration:
        """The same turns, with an answer that starts at the first of the assistant's, even if the prompt has that."""
        if isinstance(self.prompt, str):
            return self
        first_answer = _first_answer(self.prompt)
        if first_answer is None:
            return self
        turns = self.prompt[first_answer:]
        answer = to_messages(self.answer, "assistant")
        if turns[-1]["role"] == answer[0]["role"] == "assistant":  # the answer finishes a turn that the prompt began
            begun = turns.pop()
            answer[0] = answer[0] | {"content": begun["content"] + answer[0]["content"]}
        return replace(self, prompt=self.prompt[:first_answer], answer=[*turns, *answer])

    def encode(self, encoder: Encoder) -> tuple[list[int], Completion]:
        """The prompt's ids from `encoder`, and the answer with the assistant's tokens in its mask.

        For a text, the prompt is its first token and the answer is the rest.
        """
        if self.form == "text":
            return encoder.document(str(self.prompt))
        prompt_ids, [answer] = encoder.completions(self.prompt, [self.answer])
        return prompt_ids, answer


def _given(row: Row, columns: tuple[str, ...]) -> list[str]:
    """Those of `columns` in which `row` has a value, other than its prompt's."""
    prompt_column = (row.layout.prompt or "").strip().lower()
    return [column for column in columns if column != prompt_column and row.get(column) is not None]


def _note_the_choice(row: Row, chosen: str, others: list[str]) -> None:
    if others:
        row.notes.add(f"are trained on their {chosen!r}, and not on {others[0]!r}; --completion_column chooses")


def _prompt_and_answer(row: Row, column: str) -> Demonstration:
    if row.layout.prompt is None and isinstance(row.text(column), str):
        raise unclear_prompt_error(row.columns)
    prompt, [answer] = row.prompt_and_answers(column)
    if not isinstance(answer, str):
        answer = _checked_answer(row, answer, column)
    return Demonstration("completion", prompt, answer)


def _whole_column(row: Row, column: str) -> Demonstration:
    value = row.text(column)
    if isinstance(value, str):
        return Demonstration("text", value)
    first_answer = _first_answer(value)
    if first_answer is None:
        raise BadRow(row.where, f"has no turn of the assistant's after one of the user's in {column!r}.")
    return Demonstration("conversation", value[:first_answer], _checked_answer(row, value[first_answer:], column))


def _first_answer(messages: Messages) -> int | None:
    """The index of the first assistant turn that follows a user's. A greeting before that belongs to the prompt."""
    roles = [message["role"] for message in messages]
    try:
        return roles.index("assistant", roles.index("user"))
    except ValueError:
        return None


def _checked_answer(row: Row, turns: Messages, column: str) -> Messages:
    """`turns`, which start with one of the assistant's, up to its last."""
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    last = turns[answers[-1]]
    if not (last["content"].strip() or last.get("tool_calls")):
        raise BadRow(row.where, f"has an empty answer in {column!r}.")
    if answers[-1] < len(turns) - 1:
        row.notes.add("have turns after the assistant's last, which are left out")
    if any(turn.get("weight", 1) != 1 for turn in turns):
        row.notes.add("have turns with a `weight`, which is ignored")
    return turns[: answers[-1] + 1]
