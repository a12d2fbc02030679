"""Rewards for a completion's format and length."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from rewards.message_text import last_answer
from sharding import UserError

TokenIds = Sequence[Sequence[int]]  # of each completion

_NOT_A_THINK_TAG = r"(?:(?!</?think>).)"  # one character at which neither <think> nor </think> starts
_THINKING_THEN_ANSWER = rf"<think>{_NOT_A_THINK_TAG}*</think>{_NOT_A_THINK_TAG}+"


def text_of(completion: Any) -> str:
    """The text that is judged: a `completion` that is a string, or the last assistant message in a list of them."""
    return completion if isinstance(completion, str) else last_answer(completion)


def regex_format(completions: Sequence[Any], pattern: str, **_: Any) -> list[float]:
    """Score 1 for each completion that matches a regular expression, and 0 for the others.

    Args:
        completions: Each is a string or a list of chat messages. Whitespace around its text is ignored.
        pattern: The regular expression, which must match from start to end. A dot matches a line break too.
    """
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UserError(f"{pattern!r} is no regular expression: {error}. Check --reward_kwargs.") from error
    texts = [text_of(completion).strip() for completion in completions]
    return [1.0 if compiled.fullmatch(text) else 0.0 for text in texts]


def think_format(completions: Sequence[Any], **_: Any) -> list[float]:
    """Score 1 for each of `completions` that is one `<think>...</think>` followed by an answer, and 0 otherwise."""
    return regex_format(completions, _THINKING_THEN_ANSWER)


def length_penalty(
    completion_ids: TokenIds, max_completion_length: int, sampled_ids: TokenIds = (), **_: Any
) -> list[float]:
    """A penalty in proportion to a completion's length: 0 for no tokens, and -1 at the limit.

    Args:
        completion_ids: The token ids of each completion.
        max_completion_length: The limit, in tokens.
        sampled_ids: For episodes, the ids of the assistant's turns alone. Then only those count.
    """
    return [-len(ids) / max_completion_length for ids in sampled_ids or completion_ids]


def overlong_penalty(
    completion_ids: TokenIds,
    max_completion_length: int,
    buffer: int | None = None,
    sampled_ids: TokenIds = (),
    **_: Any,
) -> list[float]:
    """DAPO's soft penalty (arXiv 2503.14476): 0 for a short completion, falling linearly to -1 near the limit.

    Args:
        completion_ids: The token ids of each completion.
        max_completion_length: The limit, in tokens, at which the penalty is -1.
        buffer: How many tokens before the limit the penalty starts. By default it is a fifth of the limit.
        sampled_ids: For episodes, the ids of the assistant's turns alone. Then only those count.
    """
    if buffer is None:
        buffer = max_completion_length // 5
    buffer = max(1, buffer)
    free_tokens = max_completion_length - buffer
    penalties = [(free_tokens - len(ids)) / buffer for ids in sampled_ids or completion_ids]
    return [max(-1.0, min(0.0, penalty)) for penalty in penalties]
