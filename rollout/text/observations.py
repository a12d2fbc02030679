"""The text of observations: it never becomes a special token, and it is cut where it does not fit."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from rollout.text.cached_tokenizer import CachedTokenizer
from rollout.text.messages import Messages
from rollout.text.special_tokens import SpecialTokens, has_escapes

CUT_MARK = " [truncated]"
_CHARACTERS_OF_A_TOKEN = 8  # a first guess, which is too high for most text


class Encoded(NamedTuple):
    """Tokens that the environment adds to an episode.

    Attributes:
        ids: With the chat template's markup, up to where the assistant's next turn starts.
        messages: Those that they stand for, as the model sees them, and so with any cuts.
        cut: How many observations were cut.
    """

    ids: list[int]
    messages: Messages
    cut: int


class ObservationTokenizer:
    """Tokenizes text that holds observations, and fits them into the room that an episode has left.

    Args:
        tokenizer: A Hugging Face tokenizer.
        tokenize: Its cached form, for text without escapes.
    """

    def __init__(self, tokenizer: Any, tokenize: CachedTokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokenize = tokenize

    @cached_property
    def _markup(self) -> SpecialTokens:
        return SpecialTokens(self._tokenizer, with_all_tags=True)

    @cached_property
    def _tokenize_escaped(self) -> CachedTokenizer:
        """It takes a copy of the tokenizer, which most runs never need."""
        return CachedTokenizer(self._markup.tokenizer_for_escaped_text())

    def escape(self, value: Any) -> Any:
        """A copy of `value`, which is text or messages, in which `ids` finds no special token and no tag's token."""
        return self._markup.escape(value)

    def ids(self, text: str, context: str = "") -> list[int]:
        """The ids of `text`, which may have escapes, where it follows the text `context`."""
        tokenize = self._tokenize_escaped if has_escapes(text) else self._tokenize
        return tokenize.continuation(context, text) if context else tokenize(text)

    def fit(
        self, texts: list[str], encode: Callable[[list[str]], list[int]], max_tokens: int | None, room: int
    ) -> tuple[list[int], list[str], int] | None:
        """The ids that `encode` makes of `texts`, the texts as they were cut, and how many were. None if none fit.

        Args:
            texts: The observations.
            encode: It adds the template's markup to them.
            max_tokens: The most in one text, or None.
            room: The most ids. If there would be more, the texts get half of what the markup leaves.
        """
        texts = [text.encode(errors="replace").decode() for text in texts]  # a tokenizer takes no half of a UTF-16 pair
        limit = max(room, 0) if max_tokens is None else min(max_tokens, max(room, 0))
        kept = [self._cut(text, limit) for text in texts]
        ids = encode(kept)
        if len(ids) > room:
            markup = len(encode([""] * len(texts)))
            share = (room - markup) // 2
            lengths = [self._count(text) for text in kept]
            limit = _largest_limit(lengths, share)
            while True:
                kept = [self._cut(text, limit) for text in texts]
                ids = encode(kept)
                if limit == 0 or len(ids) - markup <= share:
                    break
                limit = limit * share // (len(ids) - markup)  # a template that quotes a text makes it longer
        if len(ids) > room:
            return None
        return ids, kept, sum(short != text for short, text in zip(kept, texts, strict=True))

    def _count(self, text: str) -> int:
        return len(self.ids(self.escape(text)))

    def _cut(self, text: str, limit: int) -> str:
        """`text`, or its start and the mark in `limit` tokens. The mark is there even if it alone is longer."""
        window = _CHARACTERS_OF_A_TOKEN * (limit + 1)
        ids = self.ids(self.escape(text[:window]))
        while window < len(text) and len(ids) <= 2 * limit:  # with a margin, as a cut word may have more tokens
            window *= 2
            ids = self.ids(self.escape(text[:window]))
        mark_tokens = self._count(CUT_MARK)
        if len(ids) <= limit or (window >= len(text) and len(ids) <= mark_tokens):
            return text

        kept_tokens = limit - mark_tokens
        while kept_tokens > 0:
            start = self._tokenizer.decode(ids[:kept_tokens], clean_up_tokenization_spaces=False)
            short = text[: len(start.rstrip("\ufffd"))] + CUT_MARK  # without a character that lacks some of its bytes
            excess = self._count(short) - limit
            if excess <= 0:
                return short
            kept_tokens -= excess
        return CUT_MARK


def _largest_limit(lengths: list[int], total: int) -> int:
    """The largest limit with which texts of these `lengths` have at most `total` tokens. Short ones stay whole."""
    for index, length in enumerate(sorted(lengths)):
        equal_share = total // (len(lengths) - index)
        if length > equal_share:
            return max(equal_share, 0)
        total -= length
    return max(lengths, default=0)
