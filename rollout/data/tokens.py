"""A tokenizer's `encode`, without special tokens of its own, and faster on chat text."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import chain
from typing import Any

_CACHED_CHARACTERS = 1 << 16


class TextTokens:
    """A tokenizer first cuts a text at its added tokens, and treats the parts apart. So the turns that recur, such as
    the system prompt and a pair's question, need to be encoded only once.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokenizer.encode("a")  # which switches off any truncation and padding in the back end
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._recent = lru_cache(maxsize=256)(self._encode)
        template, added = str(tokenizer.chat_template), list(tokenizer.added_tokens_decoder.values())
        cuts = [
            re.escape(token.content)
            for token in added
            if self._backend
            and not self._backend.encode_special_tokens
            and token.content in template
            and not (token.lstrip or token.single_word or token.normalized)  # which depend on the text before them
            and not any(token.content in other.content[1:] for other in added)
        ]
        self._before_a_token = re.compile(f"(?={'|'.join(cuts) or '(?!)'})")

    def __call__(self, text: str) -> list[int]:
        parts = filter(None, self._before_a_token.split(text))
        return list(
            chain.from_iterable((self._encode if len(x) > _CACHED_CHARACTERS else self._recent)(x) for x in parts)
        )

    def _encode(self, text: str) -> list[int]:
        if self._backend:  # this call makes no offsets, and lets other threads run
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
