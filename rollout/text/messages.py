"""Normalizing the conversation formats found in data sets to a list of {"role": ..., "content": ...}."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from rollout.groups import Text
from rollout.text.json_values import parse_cell
from rollout.text.tools import as_tool_calls
from sharding import UserError

Message = dict[str, Any]
Messages = list[Message]

MAX_MESSAGES = 4096  # some templates take time in proportion to the square of their number
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython")
_KNOWN_ROLES = (*SYSTEM_ROLES, "user", "assistant", *TOOL_ROLES)
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # LLaMA-Factory's and ms-swift's: the content is the call's JSON
# A dict is a message if it has one of these sets of keys. The second is ShareGPT's.
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"}, {"role", "tool_calls"}, {"role", "function_call"})
_MAY_START_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:|\s*\{\s*["']role["']\s*:""")
_CLEARLY_STARTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from)["']""")


def is_serialized_messages(text: str) -> bool:
    """Whether `text` is messages written as JSON or as a Python literal, as in a CSV file's cell."""
    if not _MAY_START_MESSAGES.match(text):
        return False
    try:
        value = parse_cell(text)
    except ValueError:
        return bool(_CLEARLY_STARTS_MESSAGES.match(text))  # truncated messages, which `as_messages` then reports
    turns = value if isinstance(value, list) else [value]
    return all(map(has_message_keys, turns))  # any other JSON is ordinary text


def as_messages(value: Any) -> Messages:
    """Normalize one message, a list of them, or either in serialized form. Raises ValueError with what is wrong."""
    if isinstance(value, str):
        value = parse_cell(value)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list | tuple):
        raise ValueError("it must be text, or a list of messages")
    if len(turns) > MAX_MESSAGES:
        raise ValueError(f"it has more than the limit of {MAX_MESSAGES:,} messages")

    messages: Messages = []
    unanswered: list[str] = []  # the names in calls that have a role of their own. Results in that form have none.
    for turn in turns:
        message = _normalize_message(turn)
        if message["role"] == "tool" and unanswered:
            message.setdefault("name", unanswered.pop(0))
        if message["role"] not in _CALL_ROLES:
            messages.append(message)
            continue
        if not messages or messages[-1]["role"] != "assistant":  # otherwise, the call is part of that turn
            messages.append({"role": "assistant", "content": ""})
        calls = [*messages[-1].get("tool_calls", []), *as_tool_calls(message["content"])]
        messages[-1]["tool_calls"] = calls
        unanswered = [call["function"]["name"] for call in calls]
    return messages


def to_messages(text: Text, role: str) -> Messages:
    """Plain `text` as one message with this `role`. Messages are normalized where a template could misread them."""
    if isinstance(text, str):
        return [{"role": role, "content": text}]
    return [message if _is_plain(message) else _normalize_message(message) for message in text]


def checked_messages(text: Text, role: str) -> Messages:
    """As `to_messages`, but malformed messages raise UserError."""
    try:
        return to_messages(text, role)
    except ValueError as error:
        raise UserError(f"The messages cannot be read: {error}.") from None


def joined_turns(messages: Messages, roles: Collection[str]) -> Messages:
    """`messages`, where those in a row that have the same one of `roles` are one, with blank lines between them."""
    joined: Messages = []
    for message in messages:
        if joined and message["role"] in roles and message["role"] == joined[-1]["role"]:
            joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def after_history(history: Messages, messages: Messages) -> Messages:
    """`messages` with the turns of `history` before them, unless they hold those already. A system turn stays first."""
    if not history:
        return messages
    system = [message for message in messages[:1] if message["role"] in SYSTEM_ROLES]
    turns = messages[len(system) :]
    if system == history[:1]:
        history = history[1:]
    holds_them = len(turns) > len(history) and turns[: len(history)] == history
    return messages if holds_them else [*system, *history, *turns]


def without_last_answer(messages: Messages) -> Messages:
    """`messages` without the assistant turns at its end."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def _is_plain(message: Message) -> bool:
    return isinstance(message.get("content"), str) and "tool_calls" not in message and "function_call" not in message


def has_message_keys(turn: Any) -> bool:
    """Whether `turn` is a message in one of the known forms."""
    return isinstance(turn, dict) and any(turn.keys() >= keys for keys in _MESSAGE_KEYS)


def _normalize_message(turn: Any) -> Message:
    """A message with a known `role` and text as its `content`. Its other fields are kept, unless they are None."""
    fields = {}
    if isinstance(turn, dict):
        fields = {key: value for key, value in turn.items() if value is not None}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))

    written_calls = [fields.pop("tool_calls", None), fields.pop("function_call", None)]
    calls = next(filter(None, (as_tool_calls(value) for value in written_calls if value)), None)
    if calls:
        fields["tool_calls"] = calls
    if content is None and calls:
        content = ""
    for name in REASONING_FIELDS:
        if isinstance(fields.get(name), list):
            fields[name] = "\n".join(map(_text_of, fields[name]))
    if isinstance(content, list) and all(map(_is_text_or_thinking_block, content)):
        reasoning = "".join(_text_of(block) for block in content if block["type"] != "text")
        if reasoning and reasoning != fields.get("reasoning_content"):
            fields["reasoning_content"] = f"{fields.get('reasoning_content', '')}{reasoning}"
        content = "".join(_text_of(block) for block in content if block["type"] == "text")
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError('each message needs text under "role" and "content", or under "from" and "value"')

    role = role.lower().replace("-", "_")
    role = _ROLE_ALIASES.get(role, role)
    if role not in _KNOWN_ROLES and role not in _CALL_ROLES:  # many templates would silently drop the message
        raise ValueError(f"the role {role!r} is none of {', '.join(_KNOWN_ROLES)}")
    return {"role": role, "content": content, **fields}


def _is_text_or_thinking_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in ("text", "thinking", "reasoning")


def _text_of(block: Any) -> str:
    """The text of a content block, which may hold further blocks."""
    if isinstance(block, list):
        return "".join(map(_text_of, block))
    if isinstance(block, dict):
        return _text_of(block.get(str(block.get("type"))) or block.get("text") or "")
    return str(block)
