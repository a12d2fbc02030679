"""Finding the prompt and other texts among a row's columns."""

from __future__ import annotations

import json
import logging
import re
import reprlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import Any

from rollout.data import records
from rollout.data.chat import Messages, as_messages, is_written_out, without_last_answer
from rollout.data.records import BadRow, Record
from rollout.groups import Text
from sharding import UserError

log = logging.getLogger("policy_zoo")

_PROMPTS = ("prompt", "question", "problem", "instruction")
_DIALOGUES = ("messages", "conversations", "conversation")
_CONTEXTS = ("context", "body", "passage", "input", "history")
KNOWN_COLUMNS = frozenset({*_PROMPTS, *_DIALOGUES, "chosen", "rejected", "answer", "solution"})


class DropRow(Exception):
    """Raised while encoding a row that cannot be trained on. Rows are counted by this message."""


class Verbatim(str):
    """A prompt that is the start of a longer text, and so never becomes a chat turn."""


def common_length(first: Sequence[Any], *others: Sequence[Any]) -> int:
    """Of the start that they all share."""
    return min(
        next(compress(count(), map(ne, first, other)), min(len(first), len(other))) for other in (first, *others)
    )


def _named(names: Collection[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if name.strip().lower() in wanted]


def _unclear(names: Collection[str]) -> UserError:
    return UserError(
        f"Cannot tell which column holds the prompt among: {', '.join(names)}. Name it with --prompt_column."
    )


@dataclass(frozen=True)
class Layout:
    """Which columns hold what."""

    prompt: str | None  # None: the answers hold it
    input: str | None = None
    system: str | None = None
    answer: str | None = None  # one to give the rewards as `answer`

    @classmethod
    def find(cls, names: Collection[str], prompt: str | None = None, answer: str | None = None) -> Layout:
        for flag, name in (("prompt", prompt), ("answer", answer)):
            if name is not None and name not in names and len(_named(names, [name.lower()])) != 1:
                raise UserError(f"There is no column {name!r} among: {', '.join(names)}. Check --{flag}_column.")
        if prompt is None:
            found = ["prompt"] if "prompt" in names else _named(names, _PROMPTS) or _named(names, _DIALOGUES)
            if len(found) > 1:
                raise _unclear(found)
            prompt = next(iter(found), None)
        inputs = _named(names, ["input"]) if prompt and _named([prompt], ["instruction"]) else []
        if left := [name for name in _named(names, _CONTEXTS) if prompt and name not in (prompt, *inputs)]:
            log.warning("The column %r is not part of the prompt. If it should be, join the two first.", left[0])
        return cls(prompt, next(iter(inputs), None), next(iter(_named(names, ["system"])), None), answer)

    def __str__(self) -> str:
        if self.prompt is None:
            return "There is no prompt column, so a prompt is the start that a row's answers share."
        parts = [f"Prompts come from the column {self.prompt!r}"]
        parts += ["without the last answer"] * bool(_named([self.prompt], _DIALOGUES))
        parts += [f"followed by {self.input!r}"] * bool(self.input)
        parts += [f"after the system prompt in {self.system!r}"] * bool(self.system)
        return ", ".join(parts) + "." + f" The rewards' `answer` is {self.answer!r}." * bool(self.answer)

    def row(self, record: Record) -> Row:
        row = Row(record.where, record.columns, self)
        if self.answer:
            row.columns["answer"] = row.get(self.answer)
        return row


@dataclass(frozen=True)
class Row:
    where: str
    columns: dict[str, Any]
    layout: Layout

    @property
    def prompt(self) -> Text:
        """An Alpaca `input` follows its `instruction` after a blank line."""
        if self.layout.prompt is None:
            raise _unclear(self.columns)
        prompt = self.text(self.layout.prompt)
        if isinstance(prompt, str):
            extra = self.get("input") if _named([self.layout.prompt], ["instruction"]) else None
            return prompt if extra is None or extra == "" else f"{prompt}\n\n{self._checked(str(extra))}"
        if _named([self.layout.prompt], _DIALOGUES):
            prompt = without_last_answer(prompt)
        if not any(turn["role"] == "user" and turn["content"].strip() for turn in prompt):
            raise BadRow(self.where, f"has no text from the user in {self.layout.prompt!r}.")
        return prompt

    @property
    def system(self) -> str | None:
        text = self.get("system")
        return self._checked(text) if isinstance(text, str) and text.strip() else None

    @property
    def template_variables(self) -> dict[str, Any]:
        """From TRL's columns `tools` and `chat_template_kwargs`, which may be written out as JSON."""
        values: dict[str, Any] = {}
        for name, kind in (("tools", list), ("chat_template_kwargs", dict)):
            if value := self.columns.get(name):
                with suppress(ValueError):
                    value = json.loads(value) if isinstance(value, str) else value
                if not isinstance(value, kind):
                    raise BadRow(
                        self.where, f"has {reprlib.repr(value)} as its {name!r}, which is no JSON {kind.__name__}."
                    )
                values |= value if isinstance(value, dict) else {name: value}
        return {name: value for name, value in values.items() if value is not None}

    def get(self, column: str) -> Any:
        """The value under this name, in any case, or None."""
        if column in self.columns:
            return self.columns[column]
        return next((self.columns[name] for name in _named(self.columns, [column.strip().lower()])), None)

    def text(self, column: str) -> Text:
        """A column that has to hold text or messages."""
        value = self.get(column)
        if value is None or (isinstance(value, list) and not value) or (isinstance(value, str) and not value.strip()):
            raise BadRow(self.where, f"has no {column!r}, or it is empty. Its columns are: {', '.join(self.columns)}.")
        if type(value) is int or (isinstance(value, str) and not is_written_out(value)):
            return self._checked(str(value))
        try:
            messages = as_messages(value)
        except ValueError as error:
            raise BadRow(self.where, f"has {reprlib.repr(value)} as its {column!r}, but {error}.") from None
        for message in messages:
            self._checked(message["content"])
        return messages

    def prompt_and_answers(self, *columns: str) -> tuple[Text, list[Text]]:
        """The prompt, and the answers in `columns`. Answers that are whole dialogues hold their own prompt."""
        if self.layout.prompt is None and all(self.get(column) is None for column in columns):
            raise _unclear(self.columns)
        answers = [self.text(column) for column in columns]
        dialogues = [answer for answer in answers if isinstance(answer, list) and answer[0]["role"] != "assistant"]
        if len(dialogues) == len(answers):
            prompt, answers = self._split_dialogues(dialogues)
        elif dialogues:
            raise BadRow(self.where, "has a whole dialogue for one answer and not for the other.")
        elif self.layout.prompt is not None:
            prompt = self.prompt
        else:
            prompt, answers = self._split_texts(answers, columns)
        for column, answer in zip(columns, answers, strict=True):
            if isinstance(answer, list) and not (answer[-1]["content"].strip() or answer[-1].get("tool_calls")):
                raise BadRow(self.where, f"has an empty answer in {column!r}.")
        return prompt, answers

    def _split_dialogues(self, dialogues: list[Messages]) -> tuple[Text, list[Text]]:
        shared = without_last_answer(dialogues[0][: common_length(*(dialogue[:-1] for dialogue in dialogues))])
        answers = [dialogue[len(shared) :] for dialogue in dialogues]
        if not shared or any({answer[0]["role"], answer[-1]["role"]} != {"assistant"} for answer in answers):
            raise BadRow(self.where, "has dialogues that do not start with the same question and end with an answer.")
        return shared, list(answers)

    def _split_texts(self, answers: list[Text], columns: Collection[str]) -> tuple[Text, list[Text]]:
        texts = [answer for answer in answers if isinstance(answer, str)]
        others = [name for name in self.columns if name not in _named(self.columns, [c.lower() for c in columns])]
        if len(texts) < len(answers) or any(isinstance(self.columns[name], str | list) for name in others):
            raise _unclear(self.columns)  # one of them may well be the question
        shared = texts[0][: common_length(*texts)]
        # Up to the last reply's header if the text has those, and otherwise up to the last space.
        start = re.match(r".*\n\nAssistant:|.*\S(?=\s)", shared, re.DOTALL)
        if not start:
            raise BadRow(self.where, "has no prompt, and its answers share no start; --prompt_column names a column.")
        return Verbatim(start[0]), [text[start.end() :] for text in texts]

    def _checked(self, text: str) -> str:
        if len(text) > records.MAX_CHARACTERS:
            raise records.too_large(self.where)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(self.where, "has half of a UTF-16 pair, which is no character.") from None
        return text
