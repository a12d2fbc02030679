"""One row of a data set, and how its prompt and answers are read from its columns."""

from __future__ import annotations

import reprlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

from rollout.groups import Text
from rollout.text.choices import LETTER_COLUMNS, Choices
from rollout.text.columns import (
    find_column,
    is_dialogue_column,
    is_instruction_column,
    list_names,
    matching_columns,
    unclear_prompt_error,
)
from rollout.text.json_values import MAX_ROW_DEPTH, parsed_if_json, strings_in, without_null_fields
from rollout.text.messages import (
    SYSTEM_ROLES,
    Messages,
    as_messages,
    has_message_keys,
    is_serialized_messages,
    without_last_answer,
)
from rollout.text.pairs import fill_in_pair, split_dialogues, split_texts
from rollout.text.tools import has_null_parameter
from sharding import UserError

if TYPE_CHECKING:
    from rollout.text.column_layout import ColumnLayout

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


@dataclass(frozen=True)
class Row:
    """One row of a data set, as an algorithm's `encode` gets it.

    Its prompt and answers come back as plain text, or as a list of `{"role": ..., "content": ...}` messages, whichever
    the row holds. An `Encoder` takes either. A value that is missing or malformed raises BadRow.

    Attributes:
        where: The row's file and line, for error messages.
        columns: The row's values, by column name.
        layout: Which columns hold what, in the data set that it comes from.
        from_arrow: Whether it was stored in Arrow or Parquet, where a null in a tool or a call is only padding.
        notes: What the user should be told about it. Each completes a sentence such as "3 training rows ...".
    """

    where: str
    columns: dict[str, Any]
    layout: ColumnLayout
    from_arrow: bool = False
    notes: set[str] = field(default_factory=set, compare=False)

    @property
    def prompt(self) -> Text:
        """The row's prompt.

        An Alpaca `input` follows its `instruction` after a blank line, and so do the choices of a multiple-choice
        question. A conversation in a column such as `messages` loses its last answer.
        """
        prompt = self._question()
        listing = self.choices
        if not listing:
            return prompt
        if isinstance(prompt, str):
            return f"{prompt}\n\n{listing}"
        last_question = max(index for index, message in enumerate(prompt) if message["role"] == "user")
        prompt[last_question]["content"] += f"\n\n{listing}"
        return prompt

    @property
    def history(self) -> Messages:
        """The turns before the prompt, from the column `history`: pairs of a question and an answer, or messages."""
        value = parsed_if_json(self.get(self.layout.history)) if self.layout.history else None
        if not value:
            return []
        if not isinstance(value, list) or not any(_is_pair(turn) or has_message_keys(turn) for turn in value):
            self.notes.add(f"have a {self.layout.history!r} that is no list of turns, and is not part of the prompt")
            return []
        turns = []
        for turn in value:
            if _is_pair(turn):
                question, answer = (str(text) if type(text) is int else text for text in turn)
                turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            else:
                turns.append(turn)
        return self._as_messages(turns, "history")

    @property
    def choices(self) -> str:
        """The lines that `prompt` adds to a multiple-choice question, such as `A. Rome`. For most rows it is empty."""
        return self._validated(self._choices.listing()) if self._choices else ""

    @property
    def system(self) -> str | None:
        """The row's own system prompt, from the column `system`, or None."""
        text = self.get("system")
        if text and isinstance(text, list | dict):  # a message, or content blocks
            is_blocks = isinstance(text, list) and not any(map(has_message_keys, text))
            messages = self._as_messages({"role": "system", "content": text} if is_blocks else text, "system")
            text = "\n\n".join(message["content"] for message in messages)
        if isinstance(text, str) and text.strip():
            return self._validated(text)
        return None

    @property
    def template_variables(self) -> dict[str, Any]:
        """The row's variables for the chat template, from TRL's columns `tools` and `chat_template_kwargs`."""
        variables = {}
        if self.get("tools"):
            variables["tools"] = [parsed_if_json(tool) for tool in self._json_column("tools", list)]
        if self.columns.get("chat_template_kwargs"):
            variables.update(self._json_column("chat_template_kwargs", dict))
        return {name: value for name, value in variables.items() if value is not None}

    def get(self, column: str) -> Any:
        """The raw value of `column`, whose name may differ in case, or None if the row has no such column."""
        if column in self.columns:
            return self.columns[column]
        name = find_column(self.columns, column.strip().lower())
        return None if name is None else self.columns[name]

    def at_path(self, path: str) -> Any:
        """The raw value of the column `path`, or of a field in one, such as `reward_model.ground_truth`."""
        if "." not in path or find_column(self.columns, path.strip().lower()):
            return self.get(path)
        column, *keys = path.split(".")
        value = self.get(column)
        for key in keys:
            value = parsed_if_json(value)
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            if not isinstance(value, dict) or key not in value:
                raise BadRow(self.where, f"has no {path!r}, as {reprlib.repr(value)} has no field {key!r}.")
            value = value[key]
        return value

    def letter_the_gold(self) -> None:
        """Replace an `answer` that is the index of a choice by the letter under which `prompt` lists that choice."""
        column = self._gold_column
        if column and self._choices:
            try:
                self.columns[column] = self._choices.letter_for(self.columns[column])
            except ValueError as error:
                raise BadRow(self.where, f"has choices, but {error}.") from None

    def text(self, column: str) -> Text:
        """The text or the chat messages in `column`. Messages are normalized, and may be stored as a JSON string."""
        return self._as_text(self.get(column), column)

    def prompt_and_answers(self, *columns: str) -> tuple[Text, list[Text]]:
        """The row's prompt, and its answers in `columns`, such as "chosen" and "rejected".

        If the answers are full conversations, the prompt is the turns that they share, and the answers are the rest.
        Plain-text answers are split in the same way if the data set has no prompt column.
        """
        values = fill_in_pair(self, columns)
        if self.layout.prompt is None and all(value is None for value in values):
            raise unclear_prompt_error(self.columns)
        answers = [self._as_text(value, column) for value, column in zip(values, columns, strict=True)]
        dialogues = [answer for answer in answers if isinstance(answer, list) and answer[0]["role"] != "assistant"]
        prompt: Text
        if len(dialogues) == len(answers):
            prompt, answers = split_dialogues(dialogues)
            if not prompt:
                raise BadRow(
                    self.where, "has dialogues that do not start with the same question and end with an answer."
                )
            prompt = [*self._system_turn_of_prompt(prompt), *prompt]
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

    def _system_turn_of_prompt(self, dialogue: Messages) -> Messages:
        """The system turn in the prompt's column, if the answers are conversations and their `dialogue` has none."""
        value = self.get(self.layout.prompt) if self.layout.prompt else None
        if not value or not isinstance(value, list) or dialogue[0]["role"] in SYSTEM_ROLES:
            return []
        first_turn = self._as_messages(value[:1], str(self.layout.prompt)) if has_message_keys(value[0]) else []
        return [message for message in first_turn if message["role"] in SYSTEM_ROLES]

    def _question(self) -> Text:
        """The prompt without any choices."""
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
    def _gold_column(self) -> str | None:
        if "answer" in self.columns:
            return "answer"
        return find_column(self.columns, "answer") or find_column(self.columns, "solution")

    @cached_property
    def _choices(self) -> Choices | None:
        """Those that the prompt has to list: None if there are none, or if the question lists them itself."""
        if not self.layout.choices:
            return None
        gold = self.columns[self._gold_column] if self._gold_column else None
        cell = self.get(self.layout.choices)
        if self.layout.choices == LETTER_COLUMNS:
            cell = {letter: self.columns[letter] for letter in takewhile(self.columns.__contains__, ascii_uppercase)}
            cell = {letter: value for letter, value in cell.items() if value != ""} if str(gold) in cell else None
        if not cell:
            return None
        try:
            choices = Choices.read(cell)
        except ValueError as error:
            raise BadRow(self.where, f"has choices, but {error}.") from None
        if choices is None or not choices.can_answer(gold):
            self.notes.add(f"have no choices for their gold in {self.layout.choices!r}, which is not in the prompt")
            return None
        question = self._question()
        if not isinstance(question, str):
            question = "\n".join(message["content"] for message in question)
        return None if choices.are_listed_in(question) else choices

    def _as_text(self, value: Any, column: str) -> Text:
        if value is None or (isinstance(value, list) and not value) or (isinstance(value, str) and not value.strip()):
            raise BadRow(self.where, f"has no {column!r}, or it is empty. Its columns are: {list_names(self.columns)}.")
        is_plain_text = isinstance(value, str) and not is_serialized_messages(value)
        if is_plain_text or type(value) is int:
            return self._validated(str(value))
        return self._as_messages(value, column)

    def _as_messages(self, value: Any, column: str) -> Messages:
        try:
            messages = as_messages(self._without_padding(value))
        except ValueError as error:
            raise BadRow(self.where, f"has {reprlib.repr(value)} as its {column!r}, but {error}.") from None
        for message in messages:
            self._validated(message["content"] if len(message) == 2 else "".join(strings_in(message)))
        return messages

    def _without_padding(self, value: Any) -> Any:
        is_padded = self.from_arrow or has_null_parameter(self.columns.get("tools"))
        return without_null_fields(value) if is_padded else value

    def _split_texts(self, answers: list[Text], answer_columns: Collection[str]) -> tuple[Text, list[Text]]:
        """Split plain texts into the prefix that they share, and the rest of each."""
        texts = [answer for answer in answers if isinstance(answer, str)]
        answer_names = matching_columns(self.columns, [column.lower() for column in answer_columns])
        other_values = [value for name, value in self.columns.items() if name not in answer_names]
        if len(texts) < len(answers) or any(isinstance(value, str | list) for value in other_values):
            raise unclear_prompt_error(self.columns)  # one of the other columns may well be the question
        prompt, rests = split_texts(texts)
        if not prompt:
            raise BadRow(self.where, "has no prompt, and its answers share no prefix; --prompt_column names a column.")
        return VerbatimPrompt(prompt), list(rests)

    def _json_column(self, column: str, expected_type: type) -> Any:
        """The list or dict in `column`, which may be stored as a JSON string."""
        value = parsed_if_json(self._without_padding(self.get(column)))
        if not isinstance(value, expected_type):
            raise BadRow(
                self.where,
                f"has {reprlib.repr(value)} as its {column!r}, which is no JSON {expected_type.__name__} "
                f"within the limit of {MAX_ROW_DEPTH} levels.",
            )
        self._validated("".join(strings_in(value)))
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


def _is_pair(turn: Any) -> bool:
    return isinstance(turn, list | tuple) and len(turn) == 2 and isinstance(turn[0], str)
