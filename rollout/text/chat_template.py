"""Calling a tokenizer's chat template, with messages in the form that this template reads."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from jinja2 import TemplateError

from rollout.text.messages import Message, Messages
from rollout.text.text_tools import with_tools_as_text
from rollout.text.tools import Tools
from sharding import UserError, first_line


class TemplateRefusal(TemplateError, UserError):
    """The chat template fails on a conversation, or cannot express all of it."""


def placeholder(name: str | int) -> str:
    """A word to render in place of a real text, and to find again. No template trims, escapes or contains it."""
    return f"zq{name}qz"


QUESTION = placeholder("question")
ANSWER = placeholder("answer")
ARGUMENT = placeholder("argument")
_SYSTEM = placeholder("system")

PROBE_QUESTION: Message = {"role": "user", "content": QUESTION}
PROBE_ANSWER: Message = {"role": "assistant", "content": ANSWER}
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00001", "function": {"name": "f", "arguments": {"x": ARGUMENT}}}],
}
_PROBE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A value."}}}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "A tool.", "parameters": _PROBE_PARAMETERS}}
]


class _MessageForm(NamedTuple):
    """How a template wants its messages. Most want the defaults.

    Attributes:
        content_blocks: Content as `[{"type": "text", "text": ...}]`, as the templates of vision models do.
        json_arguments: A call's arguments as a JSON string, as DeepSeek-V3's does.
        null_content: None as the content of a call without text.
    """

    content_blocks: bool = False
    json_arguments: bool = False
    null_content: bool = False


class ChatTemplate:
    """The chat template of a tokenizer, with its variables.

    Args:
        tokenizer: A Hugging Face tokenizer that has a chat template.
        variables: For the template, such as `enable_thinking`. Tools are given to `with_tools`.
        writes_tools_as_text: Write tools, calls and results in the text format, so that the template sees none.

    Attributes:
        source: The template's Jinja text.
        tools: The tools that are offered to the model, or None.
        has_tool_calls: Whether it renders the assistant's tool calls at all.
    """

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], writes_tools_as_text: bool = False) -> None:
        self.tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        self.tools: Tools | None = None
        self.writes_tools_as_text = writes_tools_as_text
        self._has_system_role = False
        self._variables = variables
        self._form = _MessageForm()
        self._probe_system: Messages = []
        if not self.probe([PROBE_QUESTION], add_generation_prompt=True):  # it may insist on a system message
            self._probe_system = [{"role": "system", "content": "A system prompt."}]
            if not self.probe([PROBE_QUESTION], add_generation_prompt=True):
                self._probe_system = []
        self._form, self.has_tool_calls = self._find_message_form()
        if writes_tools_as_text:
            with_system = [{"role": "system", "content": _SYSTEM}, PROBE_QUESTION]
            self._has_system_role = _SYSTEM in self.probe(with_system, add_generation_prompt=True)

    def with_tools(self, tools: Tools | None) -> ChatTemplate:
        """A copy that offers these `tools`."""
        template = copy.copy(self)
        template.tools = tools
        return template

    def render(self, messages: Messages, **options: bool) -> str:
        """The text of `messages`, with the `options` of `apply_chat_template`. Raises TemplateRefusal if it fails."""
        tools = self.tools
        if self.writes_tools_as_text:
            messages = with_tools_as_text(messages, tools, self._has_system_role)
            tools = None
        if any(self._form):
            messages = [_in_form(message, self._form) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, **self._variables, **options
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise TemplateRefusal(first_line(error)) from error

    def probe(self, messages: Messages, **options: bool) -> str:
        """As `render`, for finding out what the template can do: the text is empty if it fails."""
        if messages[0]["role"] != "system":
            messages = [*self._probe_system, *messages]
        try:
            return self.render(messages, **options)
        except TemplateRefusal:
            return ""

    def _find_message_form(self) -> tuple[_MessageForm, bool]:
        """The first form in which the template shows a question and a call, and whether any shows the call."""
        trial = self.with_tools(None)

        def shows(word: str, messages: Messages, form: _MessageForm) -> bool:
            trial._form = form
            text = trial.probe(messages, add_generation_prompt=messages[-1]["role"] == "user")
            return word in text and f"{{'x': '{word}'}}" not in text  # that is Python's repr of the arguments

        in_blocks = _MessageForm(content_blocks=True)
        question = [PROBE_QUESTION]
        needs_blocks = not shows(QUESTION, question, _MessageForm()) and shows(QUESTION, question, in_blocks)

        trial.tools = PROBE_TOOLS
        forms = [_MessageForm(needs_blocks, *choice) for choice in product((False, True), repeat=2)]
        for form in forms:
            if shows(ARGUMENT, [PROBE_QUESTION, PROBE_CALL], form):
                return form, True
        return forms[0], False


def _in_form(message: Message, form: _MessageForm) -> Message:
    message = dict(message)
    calls = message.get("tool_calls")
    if calls and form.json_arguments:
        message["tool_calls"] = [call | {"function": _with_json_arguments(call["function"])} for call in calls]
    if calls and form.null_content and not message["content"]:
        message["content"] = None
    elif form.content_blocks:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function["arguments"], str):
        return function
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}
