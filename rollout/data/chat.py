"""Conversations in the forms that data sets have them, as a list of {"role": ..., "content": ...}."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any

Messages = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_KEYS = ({"role", "content"}, {"from", "value"}, {"role", "tool_calls"})
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:|\s*\{\s*["']role["']\s*:""")


def is_written_out(text: str) -> bool:
    """Whether the text is messages in JSON, or as Python prints them, as in a table's cell."""
    if not _WRITTEN_OUT.match(text):
        return False
    try:
        value = _parse(text)
    except ValueError:
        return bool(re.match(r"""\s*\[\s*\{\s*["'](role|from)["']""", text))  # messages that were cut short
    turns = value if isinstance(value, list) else [value]  # other JSON is an answer like any other
    return all(isinstance(x, dict) and any(x.keys() >= keys for keys in _KEYS) for x in turns)


def as_messages(value: Any) -> Messages:
    """Raises ValueError with what is wrong."""
    if isinstance(value, str):
        value = _parse(value)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list | tuple):
        raise ValueError("it must be text, or a list of messages")
    return [_message(turn) for turn in turns]


def _parse(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ValueError("it starts as messages in JSON do, but is not valid")


def _message(turn: Any) -> dict[str, Any]:
    given = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role, content = given.pop("role", given.pop("from", None)), given.pop("content", given.pop("value", None))
    if content is None and given.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError('each message needs text under "role" and "content", or under "from" and "value"')
    if (role := _ROLES.get(role.lower(), role.lower())) not in _KNOWN_ROLES:  # many templates would leave it out
        raise ValueError(f"the role {role!r} is none of {', '.join(_KNOWN_ROLES)}")
    return {"role": role, "content": content, **given}


def without_last_answer(messages: Messages) -> Messages:
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]
