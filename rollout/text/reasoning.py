"""Telling an assistant message's reasoning from its answer, wherever the data set has put it."""

from __future__ import annotations

from typing import NamedTuple

from rollout.text.messages import Message

THINK_START = "<think>"
THINK_END = "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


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
    texts = [str(message[name]).strip() for name in REASONING_FIELDS if message.get(name)]
    return _joined(texts) if texts else ""


def split_reasoning(message: Message, start: str = THINK_START, end: str = THINK_END) -> Reply:
    """The reasoning of `message`, from its fields and from between the tags `start` and `end`, and the rest.

    The first tag may be missing, as it is in samples from a model whose prompt ends with it.
    """
    in_fields = reasoning_in_fields(message)
    content = message["content"]
    before_end, found_end, after_end = content.partition(end)
    before_start, found_start, inline = before_end.partition(start)
    if found_start and not before_start.strip():
        return Reply(_joined([in_fields, inline.strip()]), after_end.lstrip(), is_cut_off=not found_end)
    if found_end and not found_start:
        return Reply(_joined([in_fields, before_end.strip()]), after_end.lstrip())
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
