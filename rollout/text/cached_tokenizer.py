"""Tokenizing chat text faster, by caching the turns that recur."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

_MAX_CACHED_CHARACTERS = 1 << 16
_MATCHES_NOTHING = "(?!)"


class CachedTokenizer:
    """A callable that gives the same ids as `tokenizer.encode(text, add_special_tokens=False)`.

    A tokenizer first splits a text at its added tokens, such as the chat template's turn markers, and then encodes each
    chunk on its own. This class makes the same split and caches the chunks, so a turn that recurs, such as the system
    prompt or the question of a preference pair, is encoded only once.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokenizer.encode("a")  # as a side effect, this turns off any truncation and padding in the back end
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._encode_cached = lru_cache(maxsize=256)(self._encode)
        any_separator = "|".join(map(re.escape, self._separator_tokens())) or _MATCHES_NOTHING
        self._before_separator = re.compile(f"(?={any_separator})")

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for chunk in self._before_separator.split(text):
            if len(chunk) > _MAX_CACHED_CHARACTERS:
                ids += self._encode(chunk)
            elif chunk:
                ids += self._encode_cached(chunk)
        return ids

    def _separator_tokens(self) -> list[str]:
        """The chat template's added tokens before which a text can be split without changing its ids."""
        if not self._backend or self._backend.encode_special_tokens:
            return []
        template = str(self._tokenizer.chat_template)
        added_tokens = list(self._tokenizer.added_tokens_decoder.values())
        separators = []
        for token in added_tokens:
            depends_on_preceding_text = token.lstrip or token.single_word or token.normalized
            if token.content not in template or depends_on_preceding_text:
                continue
            is_inside_another_token = any(token.content in other.content[1:] for other in added_tokens)
            if not is_inside_another_token:
                separators.append(token.content)
        return separators

    def _encode(self, text: str) -> list[int]:
        if self._backend:  # this call computes no offsets, and releases the GIL
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
