"""Telling an assistant message's reasoning from its answer, wherever the data set has put it."""

from __future__ import annotations

import re
from typing import NamedTuple

from rollout.text.messages import REASONING_FIELDS, Message

THINK_START = "<think>"
THINK_END = "</think>"
_SPACE_BEFORE_ANSWER = re.compile(r"\A(?:\s*\n| )")  # an answer's first line keeps its indentation


class Reply(NamedTuple):
    """The text of an assistant message, in two parts.

    Attributes:
        reasoning: Without its tags, and empty if there is none.
        content: What follows the reasoning.
        is_cut_off: Whether the reasoning is opened and never closed, as in a sample that met a length limit.
    """

    reasoning: str
    content: str
    is_cut_off: bool = False


def reasoning_in_fields(message: Message) -> str:
    """The reasoning that `message` has beside its content. A text that is in several fields counts once."""
    texts = [message[name].strip() for name in REASONING_FIELDS if isinstance(message.get(name), str)]
    return _joined(texts) if texts else ""


def split_reasoning(message: Message, start: str = THINK_START, end: str = THINK_END) -> Reply:
    """The reasoning of `message`, from its fields and from between the tags `start` and `end`, and the rest.

    The first tag may be missing, as it is in samples from a model whose prompt ends with it. A second tag
    in the middle of a sentence, after a space or a quote, is only mentioned.
    """
    in_fields = reasoning_in_fields(message)
    content = message["content"]
    before_end, found_end, after_end = content.partition(end)
    before_start, found_start, inline = before_end.partition(start)
    after_end = _SPACE_BEFORE_ANSWER.sub("", after_end)
    if found_start and not before_start.strip():
        return Reply(_joined([in_fields, inline.strip()]), after_end, is_cut_off=not found_end)
    if found_end and not found_start and not before_end.endswith((" ", "`", "'", '"')):
        return Reply(_joined([in_fields, before_end.strip()]), after_end)
    return Reply(in_fields, content)


def with_reply(message: Message, content: str, reasoning_field: str | None = None, reasoning: str = "") -> Message:
    """A copy of `message` with this `content`, and with no reasoning but that for `reasoning_field`."""
    copy = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    copy["content"] = content
    if reasoning_field:
        copy[reasoning_field] = reasoning
    return copy


def _joined(texts: list[str]) -> str:
    return "\n\n".join(dict.fromkeys(filter(None, texts)))
