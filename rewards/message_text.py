"""The text of chat messages whose reasoning and tool calls have been parsed out of their content."""

from __future__ import annotations

import json
from itertools import groupby
from typing import Any

Messages = list[dict[str, Any]]


def content_of(message: dict[str, Any]) -> str:
    """The content of `message`. One that only calls tools may have none."""
    return message.get("content") or ""


def last_answer(messages: Messages) -> str:
    """The text of the last assistant message, with its reasoning back in `<think>` tags, and without tool calls."""
    answers = [message for message in messages if message.get("role", "assistant") == "assistant"]
    if not answers:
        return ""
    answer = answers[-1]
    reasoning = answer.get("reasoning_content")
    if not reasoning:
        return content_of(answer)
    if not content_of(answer) and not answer.get("tool_calls"):  # it was cut off while reasoning
        return f"<think>\n{reasoning}"
    return f"<think>\n{reasoning}\n</think>\n{content_of(answer)}"


def without_tool_roles(messages: Messages) -> Messages:
    """The conversation for a model that knows no tools: calls are JSON in their turn, and results are user turns."""
    plain = []
    for role, run in groupby(messages, key=lambda message: "user" if message["role"] == "tool" else message["role"]):
        parts = [part for message in run for part in [content_of(message), *_calls_as_json(message)]]
        plain.append({"role": role, "content": "\n".join(filter(None, parts))})
    return plain


def _calls_as_json(message: dict[str, Any]) -> list[str]:
    return [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or []]
