"""How rows became tokens in the releases that wrote checkpoints of format 1. Nothing is trained on these tokens.

Such a checkpoint stores only a hash of its rows' tokens. Computing that hash again, in the way that it was computed
then, tells a data set that has changed from one that is only tokenized differently now. So do not correct this file.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from rollout.groups import Completion, Text
from rollout.text.column_layout import ColumnLayout, SourceRow
from rollout.text.encoder import Encoder
from rollout.text.json_values import parsed_if_json
from rollout.text.messages import SYSTEM_ROLES, Messages
from rollout.text.rows import BadRow, Row
from rollout.text.template_text import common_prefix_length

_KNOWN_ROLES = {*SYSTEM_ROLES, "user", "assistant", "tool", "ipython", "human", "gpt", "chatgpt", "bot", "model"}


class Format1Layout(ColumnLayout):
    """A ColumnLayout that reads no history and no choices, and leaves tool calls as they are written."""

    @classmethod
    def find(cls, names: Collection[str], prompt: str | None = None, answer: str | None = None) -> ColumnLayout:
        return replace(super().find(names, prompt, answer), history=None, choices=None)

    def row(self, record: SourceRow) -> Row:
        return _Format1Row(record.where, super().row(record).columns, self)


class _Format1Row(Row):
    def prompt_and_answers(self, *columns: str) -> tuple[Text, list[Text]]:
        for column in columns:
            self.text(column)  # no other column stood in for a missing one
        return super().prompt_and_answers(*columns)

    def _as_messages(self, value: Any, column: str) -> Messages:
        messages = super()._as_messages(value, column)
        turns = parsed_if_json(value)
        turns = [turns] if isinstance(turns, dict) else turns
        if any(str(turn.get("role") or turn.get("from")).lower() not in _KNOWN_ROLES for turn in turns):
            raise BadRow(self.where, "has an unknown role.")
        return [_with_raw_fields(message, turn) for message, turn in zip(messages, turns, strict=True)]

    def _json_column(self, column: str, expected_type: type) -> Any:
        super()._json_column(column, expected_type)
        value = self.columns[column]
        return json.loads(value) if isinstance(value, str) else value


def _with_raw_fields(message: dict[str, Any], turn: dict[str, Any]) -> dict[str, Any]:
    others = {key: value for key, value in turn.items() if key not in ("role", "from", "content", "value")}
    fields = {key: value for key, value in others.items() if value is not None}
    return {"role": message["role"], "content": message["content"], **fields}


class Format1Encoder(Encoder):
    """An Encoder that renders the whole conversation, and takes all after the first difference as the answer.

    Args:
        tokenizer: As for `Encoder`.
        prompt_format: As for `Encoder`.
        system_prompt: As for `Encoder`.
        template_kwargs: As for `Encoder`.
    """

    def __init__(
        self, tokenizer: Any, prompt_format: str, system_prompt: str | None, template_kwargs: Mapping[str, Any]
    ) -> None:
        super().__init__(tokenizer, prompt_format, system_prompt, template_kwargs)
        self._variables = dict(template_kwargs)
        self._header = self._find_header() if tokenizer.chat_template and prompt_format == "auto" else ""

    def for_row(self, row: Row) -> Encoder:
        encoder = copy.copy(self)
        encoder._system_prompt = row.system or self._system_prompt
        encoder._variables = self._variables | row.template_variables
        return encoder

    def is_rendered(self, prompt: Text) -> bool:
        return isinstance(prompt, str) and bool(self._header) and self._header in prompt

    def prompt(self, prompt: Text) -> list[int]:
        if isinstance(prompt, str) and not self._becomes_user_turn(prompt):
            return self._with_bos(self._tokenize(self._with_system_text(prompt)))
        messages = self._messages(prompt)
        continues = messages[-1]["role"] == "assistant"
        return self._tokenize(
            self._render(messages, add_generation_prompt=not continues, continue_final_message=continues)
        )

    def completions(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[Completion]]:
        texts = [answer for answer in answers if isinstance(answer, str)]
        if isinstance(prompt, str) and not self._becomes_user_turn(prompt) and len(texts) == len(answers):
            prompt_ids = self.prompt(prompt)
            prompt = self._with_system_text(prompt)
            sequences = [self._with_eos(self._with_bos(self._tokenize(prompt + text))) for text in texts]
            if common_prefix_length(prompt_ids, *sequences) == 0:
                return prompt_ids, [Completion(self._with_eos(self._tokenize(text))) for text in texts]
        else:
            messages = self._messages(prompt)
            prompt_ids = self.prompt(messages)
            sequences = [self._tokenize(self._render(_with_answer(messages, answer))) for answer in answers]
        boundary = common_prefix_length(prompt_ids, *sequences)
        return prompt_ids[:boundary], [Completion(sequence[boundary:]) for sequence in sequences]

    def _with_system_text(self, prompt: str) -> str:
        if self._system_prompt and not self.is_rendered(prompt):
            return f"{self._system_prompt}\n\n{prompt}"
        return prompt

    def _messages(self, prompt: Text) -> Messages:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system_prompt and messages[0]["role"] not in SYSTEM_ROLES:
            return [{"role": "system", "content": self._system_prompt}, *messages]
        return messages

    def _render(self, messages: Messages, **options: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **self._variables, **options)
        except (TypeError, ValueError) as error:
            raise TemplateError(str(error)) from error

    def _find_header(self) -> str:
        messages = [{"role": "user", "content": "a"}]
        with_header = self._render(messages, add_generation_prompt=True)
        header = with_header[common_prefix_length(self._render(messages), with_header) :].strip()
        if not header[:1].isalpha():
            return header
        return with_header[: with_header.rindex(header)][-2:].rpartition("a")[2] + header


def _with_answer(messages: Messages, answer: Text) -> Messages:
    first, *rest = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    if messages[-1]["role"] == first["role"] == "assistant":
        return [*messages[:-1], first | {"content": messages[-1]["content"] + first["content"]}, *rest]
    return [*messages, first, *rest]
