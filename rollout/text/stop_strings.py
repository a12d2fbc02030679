"""Finding the token at which a sample's text has reached a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from sharding import UserError


class StopStrings:
    """Texts that end a sample. It ends with the token that completes the first of them, and keeps that token whole.

    They are looked for in the sample's own text, with its special tokens, and never in the prompt.

    Args:
        strings: The texts. They are kept as `self.strings`.
        tokenizer: The policy's.
    """

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        if isinstance(strings, str) or not strings or not all(isinstance(text, str) and text for text in strings):
            raise UserError(f"Stop strings must be a list of texts, none of them empty, not {strings!r}.")
        self.strings = tuple(strings)
        self._tokenizer = getattr(tokenizer, "backend_tokenizer", None)
        if self._tokenizer is None:
            raise UserError(
                f"Stop strings need a tokenizer with a tokenizer.json, and {type(tokenizer).__name__} has none. "
                "Give stop_token_ids instead."
            )
        # SentencePiece drops a space at the start of a text, so a sample is decoded as what follows this word.
        self._lead_in = tokenizer.encode("a", add_special_tokens=False)

    def watcher(self) -> StopWatcher:
        """An object for one sample, whose `sees_stop(token)` takes each token in turn, and is True if that ends it."""
        return StopWatcher(self.strings, self._tokenizer, self._lead_in)

    def length(self, ids: Iterable[int]) -> int | None:
        """How many of a sample's `ids` it keeps, or None if they reach no stop string."""
        watcher = self.watcher()
        return next((count for count, token in enumerate(ids, 1) if watcher.sees_stop(token)), None)


class StopWatcher:
    """Decodes one sample as it grows, with the incremental decoder that vLLM uses. A token costs the same anywhere.

    Attributes:
        tokens_seen: How many tokens it has been given.
    """

    def __init__(self, strings: Sequence[str], tokenizer: Any, lead_in: list[int]) -> None:
        self.tokens_seen = 0
        self._strings = strings
        self._tokenizer = tokenizer
        self._lead_in = lead_in
        self._longest = max(map(len, strings))
        self._tail = ""
        self._restart()

    def sees_stop(self, token: int) -> bool:
        """Take the sample's next `token`, and return whether it completes a stop string."""
        self.tokens_seen += 1
        text = self._tail + self._decode(token)
        self._tail = text[-self._longest :]
        return any(string in text for string in self._strings)

    def _decode(self, token: int) -> str:
        """The new text. There is none while the last character lacks some of its bytes."""
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception as error:  # `tokenizers` raises no narrower type
            if "Invalid prefix" not in str(error):
                raise
        self._restart()  # a stray byte has changed how the bytes before it decode
        return self._stream.step(self._tokenizer, token) or ""

    def _restart(self) -> None:
        from tokenizers.decoders import DecodeStream

        self._stream = DecodeStream(skip_special_tokens=False)
        for token in self._lead_in:
            self._stream.step(self._tokenizer, token)
