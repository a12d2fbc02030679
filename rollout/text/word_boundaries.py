"""Whether a tokenizer encodes each word on its own, as many byte-level BPE tokenizers do. Then words can be cached."""

from __future__ import annotations

import json
import re
from typing import Any

WORD_BOUNDARY = re.compile(r" (?<=\S )")  # a space after anything but whitespace. It belongs to the next word.

# The patterns of Qwen and of GPT-4 and Llama 3. As in GPT-2's, a space after a word can only start a piece.
_KNOWN_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]
_PROBE_TEXT = (
    "It's of the 12 345 eggs, so: (a) = $6.50 -- ok?! \n\n  x \t y   A B <<3+4=7>> caf\u00e9 \u4f60 \u597d . end "
)


def split_into_words(text: str) -> list[str]:
    """The parts of `text` between its word boundaries, each but the first without the space that starts it."""
    return WORD_BOUNDARY.split(text)


def encodes_words_independently(backend: Any) -> bool:
    """Whether the `tokenizers.Tokenizer` `backend` gives a text the ids of its words, one after another."""
    normalizer = backend.normalizer
    if backend.pre_tokenizer is None or getattr(backend.model, "dropout", None):
        return False
    if normalizer is not None and type(normalizer).__name__ != "NFC":
        return False
    added_tokens = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or WORD_BOUNDARY.search(token.content) for token in added_tokens):
        return False
    return _splits_as_gpt_does(backend.pre_tokenizer) and _agrees_on_the_probe(backend.pre_tokenizer)


def _splits_as_gpt_does(pre_tokenizer: Any) -> bool:
    if type(pre_tokenizer).__name__ not in ("Sequence", "ByteLevel"):
        return False
    config = json.loads(pre_tokenizer.__getstate__())
    has_gpt_pattern = False
    for step in config.get("pretokenizers", [config]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            has_gpt_pattern = has_gpt_pattern or step["use_regex"]
        elif step["type"] == "Split" and step["pattern"].get("Regex") in _KNOWN_PATTERNS:
            has_gpt_pattern = True
        elif step["type"] != "Digits":
            return False
    return has_gpt_pattern


def _agrees_on_the_probe(pre_tokenizer: Any) -> bool:
    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(text)]

    first, *others = split_into_words(_PROBE_TEXT)
    return pieces(_PROBE_TEXT) == pieces(first) + [piece for word in others for piece in pieces(f" {word}")]
