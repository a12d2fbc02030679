"""Rewards for a completion's form and length."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from sharding import UserError


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def regex_format(completions: Sequence[Any], pattern: str, **_: Any) -> list[float]:
    """1 where `pattern` matches the whole completion, without the space around it. A dot matches a line break too."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UserError(f"{pattern!r} is no regular expression: {error}. Check --reward_kwargs.") from error
    return [float(bool(compiled.fullmatch(text_of(completion).strip()))) for completion in completions]


def think_format(completions: Sequence[Any], **_: Any) -> list[float]:
    """1 for one `<think>...</think>` at the start, with an answer after it."""
    return regex_format(completions, r"<think>(?:(?!</?think>).)*</think>(?:(?!</?think>).)+")


def length_penalty(completion_ids: Sequence[Sequence[int]], max_completion_length: int, **_: Any) -> list[float]:
    """From 0 for no tokens to -1 at the limit."""
    return [-len(ids) / max_completion_length for ids in completion_ids]


def overlong_penalty(
    completion_ids: Sequence[Sequence[int]], max_completion_length: int, buffer: int | None = None, **_: Any
) -> list[float]:
    """0, and then down to -1 over the last `buffer` tokens before the limit: by default a fifth (arXiv 2503.14476)."""
    buffer = max(1, max_completion_length // 5 if buffer is None else buffer)
    return [max(-1.0, min(0.0, (max_completion_length - buffer - len(ids)) / buffer)) for ids in completion_ids]
