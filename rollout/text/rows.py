"""One row of a data set, and how its prompt and answers are read from its columns."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import Any, ClassVar, Protocol

from rollout.groups import Text
from rollout.text.columns import (
    DIALOGUE_COLUMNS,
    PROMPT_COLUMNS,
    find_column,
    find_input_columns,
    find_prompt_column,
    is_dialogue_column,
    is_instruction_column,
    matching_columns,
    require_column,
    unclear_prompt_error,
)
from rollout.text.messages import Messages, as_messages, is_serialized_messages, without_last_answer
from sharding import UserError

MAX_ROW_CHARACTERS = 16 << 20  # about four million tokens


class BadRow(UserError):
    """An error in one row. It stops the run, unless `--skip_bad_rows` drops and counts the row.

    Args:
        where: The row's file and line.
        problem: What is wrong, as the rest of a sentence that starts with `where`.
    """

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)

    def __str__(self) -> str:
        return " ".join(self.args)


class DropRow(Exception):
    """Raised while encoding a valid row that cannot be trained on, such as one that is too long.

    The row is skipped. The message is the reason, and the log counts the dropped rows by it.
    """


class VerbatimPrompt(str):
    """A prompt that was cut from the start of a longer text, and so never goes through the chat template."""


class SourceRow(Protocol):
    """A row as a file reader gives it, before its columns are interpreted."""

    @property
    def where(self) -> str:
        """The row's file and line, for error messages."""

    @property
    def columns(self) -> dict[str, Any]:
        """The row's values, by column name."""


def common_prefix_length(first: Sequence[Any], *others: Sequence[Any]) -> int:
    """The length of the longest prefix that all of the sequences share."""
    length = len(first)
    for other in others:
        mismatches = compress(count(), map(ne, first, other))  # their indices, found without a Python loop
        length = min(length, next(mismatches, len(other)))
    return length


@dataclass(frozen=True)
class ColumnLayout:
    """Which columns of a data set hold the prompt, the system prompt and the expected answer. `find` builds one.

    Attributes:
        prompt: The prompt's column. None if there is none, and a prompt is the prefix that a row's answers share.
        input: The `input` column of the Alpaca format, whose text follows the `instruction`.
        system: The system prompt's column.
        answer: A column that reward functions also get under the name `answer`.
        KNOWN_NAMES: The usual names of prompt and answer columns, in lower case.
    """

    KNOWN_NAMES: ClassVar = frozenset({*PROMPT_COLUMNS, *DIALOGUE_COLUMNS, "chosen", "rejected", "answer", "solution"})

    prompt: str | None
    input: str | None = None
    system: str | None = None
    answer: str | None = None

    @classmethod
    def find(cls, names: Collection[str], prompt: str | None = None, answer: str | None = None) -> ColumnLayout:
        """Work out the layout from the columns' names. Raises UserError if a column is missing or ambiguous.

        Args:
            names: The names of the data set's columns.
            prompt: The prompt's column, from `--prompt_column`. By default it is found by its name.
            answer: The expected answer's column, from `--answer_column`.
        """
        if prompt is not None:
            require_column(names, prompt, "--prompt_column")
        if answer is not None:
            require_column(names, answer, "--answer_column")
        if prompt is None:
            prompt = find_prompt_column(names)
        inputs = find_input_columns(names, prompt) if prompt else []
        return cls(prompt, input=inputs[0] if inputs else None, system=find_column(names, "system"), answer=answer)

    def __str__(self) -> str:
        if self.prompt is None:
            return "There is no prompt column, so a prompt is the prefix that a row's answers share."
        description = f"Prompts come from the column {self.prompt!r}"
        if is_dialogue_column(self.prompt):
            description += ", without the last answer"
        if self.input:
            description += f", followed by {self.input!r}"
        if self.system:
            description += f", after the system prompt in {self.system!r}"
        description += "."
        if self.answer:
            description += f" The rewards' `answer` is {self.answer!r}."
        return description

    def row(self, record: SourceRow) -> Row:
        """A Row with this layout, from any `record` that has `where` and `columns`.

        The two share the dict of columns. If the layout has an `answer` column, its value is added as `answer`.
        """
        row = Row(record.where, record.columns, self)
        if self.answer:
            row.columns["answer"] = row.get(self.answer)
        return row


@dataclass(frozen=True)
class Row:
    """One row of a data set, as an algorithm's `encode` gets it.

    Its prompt and answers come back as plain text, or as a list of `{"role": ..., "content": ...}` messages, whichever
    the row holds. An `Encoder` takes either. A value that is missing or malformed raises BadRow.

    Attributes:
        where: The row's file and line, for error messages.
        columns: The row's values, by column name.
        layout: Which columns hold what, in the data set that it comes from.
    """

    where: str
    columns: dict[str, Any]
    layout: ColumnLayout

    @property
    def prompt(self) -> Text:
        """The row's prompt.

        An Alpaca `input` follows its `instruction` after a blank line. A conversation in a column such as `messages`
        loses its last answer.
        """
        column = self.layout.prompt
        if column is None:
            raise unclear_prompt_error(self.columns)
        prompt = self.text(column)
        if isinstance(prompt, str):
            alpaca_input = self.get("input") if is_instruction_column(column) else None
            if alpaca_input is None or alpaca_input == "":
                return prompt
            return f"{prompt}\n\n{self._validated(str(alpaca_input))}"

        if is_dialogue_column(column):
            prompt = without_last_answer(prompt)
        if not any(turn["role"] == "user" and turn["content"].strip() for turn in prompt):
            raise BadRow(self.where, f"has no text from the user in {column!r}.")
        return prompt

    @property
    def system(self) -> str | None:
        """The row's own system prompt, from the column `system`, or None."""
        text = self.get("system")
        if isinstance(text, str) and text.strip():
            return self._validated(text)
        return None

    @property
    def template_variables(self) -> dict[str, Any]:
        """The row's variables for the chat template, from TRL's columns `tools` and `chat_template_kwargs`."""
        variables = {}
        if self.columns.get("tools"):
            variables["tools"] = self._json_column("tools", list)
        if self.columns.get("chat_template_kwargs"):
            variables.update(self._json_column("chat_template_kwargs", dict))
        return {name: value for name, value in variables.items() if value is not None}

    def get(self, column: str) -> Any:
        """The raw value of `column`, whose name may differ in case, or None if the row has no such column."""
        if column in self.columns:
            return self.columns[column]
        name = find_column(self.columns, column.strip().lower())
        return None if name is None else self.columns[name]

    def text(self, column: str) -> Text:
        """The text or the chat messages in `column`. Messages are normalized, and may be stored as a JSON string."""
        value = self.get(column)
        if value is None or (isinstance(value, list) and not value) or (isinstance(value, str) and not value.strip()):
            raise BadRow(self.where, f"has no {column!r}, or it is empty. Its columns are: {', '.join(self.columns)}.")
        is_plain_text = isinstance(value, str) and not is_serialized_messages(value)
        if is_plain_text or type(value) is int:
            return self._validated(str(value))

        try:
            messages = as_messages(value)
        except ValueError as error:
            raise BadRow(self.where, f"has {reprlib.repr(value)} as its {column!r}, but {error}.") from None
        for message in messages:
            self._validated(message["content"])
        return messages

    def prompt_and_answers(self, *columns: str) -> tuple[Text, list[Text]]:
        """The row's prompt, and its answers in `columns`, such as "chosen" and "rejected".

        If the answers are full conversations, the prompt is the turns that they share, and the answers are the rest.
        Plain-text answers are split in the same way if the data set has no prompt column.
        """
        if self.layout.prompt is None and all(self.get(column) is None for column in columns):
            raise unclear_prompt_error(self.columns)
        answers = [self.text(column) for column in columns]
        dialogues = [answer for answer in answers if isinstance(answer, list) and answer[0]["role"] != "assistant"]
        if len(dialogues) == len(answers):
            prompt, answers = self._split_dialogues(dialogues)
        elif dialogues:
            raise BadRow(self.where, "has a full conversation for one answer and not for the other.")
        elif self.layout.prompt is not None:
            prompt = self.prompt
        else:
            prompt, answers = self._split_texts(answers, columns)

        for column, answer in zip(columns, answers, strict=True):
            if isinstance(answer, list) and not (answer[-1]["content"].strip() or answer[-1].get("tool_calls")):
                raise BadRow(self.where, f"has an empty answer in {column!r}.")
        return prompt, answers

    def _split_dialogues(self, dialogues: list[Messages]) -> tuple[Text, list[Text]]:
        """Split conversations into the turns that they share, and the rest of each."""
        shared_turns = common_prefix_length(*[dialogue[:-1] for dialogue in dialogues])
        prompt = without_last_answer(dialogues[0][:shared_turns])
        answers = [dialogue[len(prompt) :] for dialogue in dialogues]
        if not prompt or not all(answer[0]["role"] == answer[-1]["role"] == "assistant" for answer in answers):
            raise BadRow(self.where, "has dialogues that do not start with the same question and end with an answer.")
        return prompt, list(answers)

    def _split_texts(self, answers: list[Text], answer_columns: Collection[str]) -> tuple[Text, list[Text]]:
        """Split plain texts into the prefix that they share, and the rest of each."""
        texts = [answer for answer in answers if isinstance(answer, str)]
        answer_names = matching_columns(self.columns, [column.lower() for column in answer_columns])
        other_values = [value for name, value in self.columns.items() if name not in answer_names]
        if len(texts) < len(answers) or any(isinstance(value, str | list) for value in other_values):
            raise unclear_prompt_error(self.columns)  # one of the other columns may well be the question

        prefix = texts[0][: common_prefix_length(*texts)]
        # The prompt ends with the last "Assistant:" header if the text has one, and otherwise before the last space.
        prompt = re.match(r".*\n\nAssistant:|.*\S(?=\s)", prefix, re.DOTALL)
        if not prompt:
            raise BadRow(self.where, "has no prompt, and its answers share no prefix; --prompt_column names a column.")
        return VerbatimPrompt(prompt[0]), [text[prompt.end() :] for text in texts]

    def _json_column(self, column: str, expected_type: type) -> Any:
        """The list or dict in `column`, which may be stored as a JSON string."""
        value = self.columns[column]
        if isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        if not isinstance(value, expected_type):
            raise BadRow(
                self.where, f"has {reprlib.repr(value)} as its {column!r}, which is no JSON {expected_type.__name__}."
            )
        return value

    def _validated(self, text: str) -> str:
        """`text`, unless it is too long or is not valid Unicode."""
        if len(text) > MAX_ROW_CHARACTERS:
            raise UserError(
                f"{self.where} has a text of more than the limit of {MAX_ROW_CHARACTERS:,} characters. Remove it."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(self.where, "has half of a UTF-16 pair, which is no character.") from None
        return text
