"""How rows became tokens in the releases that wrote checkpoints of format 1. Nothing is trained on these tokens.

Such a checkpoint stores only a hash of its rows' tokens. Computing that hash again, in the way that it was computed
then, tells a data set that has changed from one that is only tokenized differently now. So do not correct this file.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from rollout.groups import Completion, Text
from rollout.text.cached_tokenizer import CachedTokenizer
from rollout.text.column_layout import ColumnLayout, SourceRow
from rollout.text.encoder import Encoder
from rollout.text.json_values import parsed_if_json
from rollout.text.messages import SYSTEM_ROLES, Messages
from rollout.text.rows import BadRow, Row
from rollout.text.template_text import common_prefix_length

_ROLES = {role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")


class Format1Layout(ColumnLayout):
    """A ColumnLayout that reads no history and no choices, and leaves tool calls as they are written."""

    @classmethod
    def find(cls, names: Collection[str], prompt: str | None = None, answer: str | None = None) -> ColumnLayout:
        return replace(super().find(names, prompt, answer), history=None, choices=None)

    def row(self, record: SourceRow) -> Row:
        return _Format1Row(record.where, super().row(record).columns, self)


class _Format1Row(Row):
    @property
    def system(self) -> str | None:
        return super().system if isinstance(self.get("system"), str) else None

    @property
    def template_variables(self) -> dict[str, Any]:
        variables = {}
        if self.columns.get("tools"):
            variables["tools"] = self._json_column("tools", list)
        if self.columns.get("chat_template_kwargs"):
            variables.update(self._json_column("chat_template_kwargs", dict))
        return {name: value for name, value in variables.items() if value is not None}

    def prompt_and_answers(self, *columns: str) -> tuple[Text, list[Text]]:
        for column in columns:
            self.text(column)  # no other column stood in for a missing one
        return super().prompt_and_answers(*columns)

    def _system_turn_of_prompt(self, dialogue: Messages) -> Messages:
        return []

    def _without_padding(self, value: Any) -> Any:
        return value

    def _as_messages(self, value: Any, column: str) -> Messages:
        turns = parsed_if_json(value)
        turns = [turns] if isinstance(turns, dict) else turns
        if not isinstance(turns, list | tuple) or not all(isinstance(turn, dict) for turn in turns):
            raise BadRow(self.where, "has no messages.")
        return [self._as_message(turn) for turn in turns]

    def _as_message(self, turn: dict[str, Any]) -> dict[str, Any]:
        fields = {key: value for key, value in turn.items() if value is not None}
        role = str(fields.pop("role", fields.pop("from", None))).lower()
        content = fields.pop("content", fields.pop("value", None))
        if content is None and fields.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(isinstance(b, dict) and b.get("type") == "text" for b in content):
            content = "".join(str(block.get("text") or "") for block in content)
        if role not in _ROLES or not isinstance(content, str):
            raise BadRow(self.where, "has a malformed message.")
        return {"role": _ROLES[role], "content": self._validated(content), **fields}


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
        self._tokenize = CachedTokenizer(tokenizer)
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
            return self._ids.plain_prompt(self._with_system_text(prompt))
        messages = self._messages(prompt)
        continues = messages[-1]["role"] == "assistant"
        return self._ids.chat_prompt(
            self._render(messages, add_generation_prompt=not continues, continue_final_message=continues)
        )

    def completions(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[Completion]]:
        texts = [answer for answer in answers if isinstance(answer, str)]
        if isinstance(prompt, str) and not self._becomes_user_turn(prompt) and len(texts) == len(answers):
            return self._ids.plain_answers(self._with_system_text(prompt), texts)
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
