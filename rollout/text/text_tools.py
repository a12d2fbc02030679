"""The text format for tools, which needs nothing of a chat template but user and assistant turns.

    system:    You can call these tools: ...
    assistant: <tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>
    user:      <tool_response>3</tool_response>

Models are trained on these exact words, so they must not change.
"""

from __future__ import annotations

import json
from typing import Any

from rollout.text.messages import SYSTEM_ROLES, TOOL_ROLES, Message, Messages
from rollout.text.tools import ToolCall, Tools, function_of, in_openai_form

_BEFORE_SCHEMAS = "You can call these tools:"
_AFTER_SCHEMAS = 'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


def with_tools_as_text(messages: Messages, tools: Tools | None, has_system_role: bool) -> Messages:
    """`messages` with the schemas of `tools`, the calls and the results written into the content of ordinary turns.

    Args:
        messages: They are not changed.
        tools: Those that are offered, or None.
        has_system_role: Whether the template takes a system message. If not, the schemas start the first user turn.
    """
    written: Messages = []
    after_result = False
    for message in messages:
        is_result = message["role"] in TOOL_ROLES
        if is_result:
            message = {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        elif "tool_calls" in message:
            message = _with_calls_as_text(message)
        shares_a_turn = (is_result or after_result) and written and written[-1]["role"] == message["role"] == "user"
        if shares_a_turn:
            written[-1] = written[-1] | {"content": f"{written[-1]['content']}\n{message['content']}"}
        else:
            written.append(message)
        after_result = is_result
    return _with_schemas(written, tools, has_system_role) if tools else written


def _with_schemas(messages: Messages, tools: Tools, has_system_role: bool) -> Messages:
    offer = "\n".join([_BEFORE_SCHEMAS, *map(_schema_text, tools), _AFTER_SCHEMAS])
    first, *others = messages
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *others]
    if has_system_role:
        return [{"role": "system", "content": offer}, *messages]
    return [first | {"content": f"{offer}\n\n{first['content']}"}, *others]


def _with_calls_as_text(message: Message) -> Message:
    lines = [message["content"], *map(_call_text, message["tool_calls"])]
    without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    return without_calls | {"content": "\n".join(filter(None, lines))}


def _call_text(call: ToolCall) -> str:
    function = function_of(call)
    return f"<tool_call>{_json({'name': function['name'], 'arguments': function['arguments']})}</tool_call>"


def _schema_text(tool: Any) -> str:
    if callable(tool):
        from transformers.utils import get_json_schema

        tool = get_json_schema(tool)
    return _json(function_of(in_openai_form(tool)) if isinstance(tool, dict) else tool)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
