"""Normalizing the conversation formats found in data sets to a list of {"role": ..., "content": ...}."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any

Messages = list[dict[str, Any]]

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# A dict is a message if it has one of these sets of keys. The second is ShareGPT's.
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"}, {"role", "tool_calls"})
_MAY_START_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:|\s*\{\s*["']role["']\s*:""")
_CLEARLY_STARTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from)["']""")


def is_serialized_messages(text: str) -> bool:
    """Whether `text` is messages written as JSON or as a Python literal, as in a CSV file's cell."""
    if not _MAY_START_MESSAGES.match(text):
        return False
    try:
        value = _deserialize(text)
    except ValueError:
        return bool(_CLEARLY_STARTS_MESSAGES.match(text))  # truncated messages, which `as_messages` then reports
    turns = value if isinstance(value, list) else [value]
    return all(map(_has_message_keys, turns))  # any other JSON is ordinary text


def as_messages(value: Any) -> Messages:
    """Normalize one message, a list of them, or either in serialized form. Raises ValueError with what is wrong."""
    if isinstance(value, str):
        value = _deserialize(value)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list | tuple):
        raise ValueError("it must be text, or a list of messages")
    return [_normalize_message(turn) for turn in turns]


def without_last_answer(messages: Messages) -> Messages:
    """`messages` without the assistant turns at its end."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def _deserialize(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError("it starts like messages in JSON, but is not valid")


def _has_message_keys(turn: Any) -> bool:
    return isinstance(turn, dict) and any(turn.keys() >= keys for keys in _MESSAGE_KEYS)


def _normalize_message(turn: Any) -> dict[str, Any]:
    """A message with a known `role` and text as its `content`. Its other fields are kept, unless they are None."""
    fields = {}
    if isinstance(turn, dict):
        fields = {key: value for key, value in turn.items() if value is not None}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))

    if content is None and fields.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_block, content)):
        content = "".join(str(block.get("text") or "") for block in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError('each message needs text under "role" and "content", or under "from" and "value"')

    role = role.lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _KNOWN_ROLES:  # many templates would silently drop the message
        raise ValueError(f"the role {role!r} is none of {', '.join(_KNOWN_ROLES)}")
    return {"role": role, "content": content, **fields}


def _is_text_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text"
