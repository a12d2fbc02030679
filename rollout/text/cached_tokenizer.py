"""Tokenizing chat text faster, by caching the turns and the words that recur."""

from __future__ import annotations

from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

from rollout.text.template_text import any_of
from rollout.text.word_boundaries import encodes_words_independently, split_into_words

_MAX_CACHED_CHARACTERS = 1 << 16
_MAX_CACHED_WORDS = 1 << 18
_MAX_WORD_CHARACTERS = 128
_CONTEXT_CHARACTERS = 256  # no token reaches further back from a boundary
_SLICE_CHARACTERS = 1 << 16
_CHARACTERS_OF_A_LONG_TOKEN = 6  # a text with no more for each token that may fit is simply tokenized
_TOKENS_ADDED_BY_A_CUT = 64  # a generous bound


class _WordCache(dict[str, tuple[int, ...]]):
    """The ids of each word, with the text `before` in front of it. It starts afresh when it is full."""

    def __init__(self, backend: Any, before: str) -> None:
        self._backend = backend
        self._before = before

    def __missing__(self, word: str) -> tuple[int, ...]:
        if len(self) >= _MAX_CACHED_WORDS:
            self.clear()
        # This call keeps the GIL. For one word, handing that over would cost more than the call.
        ids = self[word] = tuple(self._backend.encode(self._before + word, add_special_tokens=False).ids)
        return ids


class CachedTokenizer:
    """A callable that gives the same ids as `tokenizer.encode(text, add_special_tokens=False)`.

    A tokenizer first splits a text at its added tokens, such as the chat template's turn markers, and then encodes each
    chunk on its own. This class makes the same split and caches the chunks, so a turn that recurs, such as the system
    prompt or the question of a preference pair, is encoded only once. Where the tokenizer allows it, so is each word.

    Attributes:
        characters_by_word: How much text has been looked up word by word, which holds the GIL.
        characters_in_full: How much has gone to the tokenizer in full, which releases it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.characters_by_word = 0
        self.characters_in_full = 0
        self._tokenizer = tokenizer
        tokenizer.encode("a")  # as a side effect, this turns off any truncation and padding in the back end
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._encode_cached = lru_cache(maxsize=256)(self._encode_by_words)
        self._first_words = _WordCache(self._backend, before="")
        self._later_words = _WordCache(self._backend, before=" ")
        self._caches_words = self._backend is not None and encodes_words_independently(self._backend)
        self._separator = any_of(self._separator_tokens())

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for chunk in self._chunks(text):
            if len(chunk) > _MAX_CACHED_CHARACTERS:
                ids += self._encode(chunk)
            elif chunk:
                ids += self._encode_cached(chunk)
        return ids

    def continuation(self, context: str, text: str) -> list[int]:
        """The ids of `text` where it follows `context`, whose own ids are settled.

        Encoding `text` alone would not do, as SentencePiece tokenizers start a text with a space. If a token would span
        the boundary, a character that merges with nothing stands in for the context.
        """
        for before in (self._chunks(context[-_CONTEXT_CHARACTERS:])[-1], "\n", "0"):
            ids_before = self(before)
            ids = self(before + text)
            if ids[: len(ids_before)] == ids_before:
                return ids[len(ids_before) :]
        return self(text)

    def start_beyond(self, text: str, max_tokens: int) -> str | None:
        """A start of a very long `text` that has more than `max_tokens` tokens already, or None if all may fit.

        A tokenizer takes hundreds of bytes for each character, so this counts one slice at a time and stops early.
        """
        if len(text) <= max(_SLICE_CHARACTERS, _CHARACTERS_OF_A_LONG_TOKEN * max_tokens):
            return None
        tokens = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            tokens += len(self._encode(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_ADDED_BY_A_CUT
            if tokens > max_tokens:
                return text[:end]
        return None

    def _chunks(self, text: str) -> list[str]:
        starts = [match.start() for match in self._separator.finditer(text, 1)]
        if not starts:
            return [text]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]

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

    def _encode_by_words(self, text: str) -> list[int]:
        words = split_into_words(text) if self._caches_words else []
        if not words or max(map(len, words)) > _MAX_WORD_CHARACTERS:
            return self._encode(text)
        self.characters_by_word += len(text)
        return [*self._first_words[words[0]], *chain.from_iterable(map(self._later_words.__getitem__, words[1:]))]

    def _encode(self, text: str) -> list[int]:
        self.characters_in_full += len(text)
        if self._backend:  # this call computes no offsets, and releases the GIL
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
