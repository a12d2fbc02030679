"""Text in a row that spells a special token, such as `<|im_end|>`. A tokenizer turns it into that token."""

from __future__ import annotations

import copy
import json
import re
from typing import Any

from rollout.text.json_values import strings_in
from rollout.text.reasoning import THINK_END, THINK_START
from rollout.text.template_text import any_of
from sharding import UserError

# A Unicode noncharacter, which is reserved for a program's own use. Inside a token's text, it keeps that from matching.
_BREAK = "\ufdd0"
_TAG = re.compile(r"\s*(<.+>|\[.+\])\s*")


def has_escapes(text: str) -> bool:
    """Whether `text` needs the tokenizer from `SpecialTokens.tokenizer_for_escaped_text`."""
    return _BREAK in text


class SpecialTokens:
    """Finds the special tokens of `tokenizer` in users' text, and can keep them text.

    Added tokens that the chat template writes count too, as DeepSeek's role markers are not flagged as special. The
    think tags do not: prompts mention them in order to ask for those very tokens.

    Args:
        tokenizer: A Hugging Face tokenizer.
        with_all_tags: Also count the think tags, and any other added token in brackets, as an observation needs.
    """

    def __init__(self, tokenizer: Any, with_all_tags: bool = False) -> None:
        template = str(tokenizer.chat_template or "")
        added = tokenizer.added_tokens_decoder.values()
        texts = {token.content for token in added if token.special or token.content in template}
        self._texts = {text for text in texts if len(text.strip()) > 1} - {THINK_START, THINK_END}
        if with_all_tags:
            self._texts |= {token.content for token in added if _TAG.fullmatch(token.content)}
        self._pattern = any_of(self._texts)
        self._tokenizer = tokenizer
        self._with_all_tags = with_all_tags

    def find(self, value: Any) -> set[str]:
        """The tokens that are spelled anywhere in `value`, which is text, or dicts and lists of it."""
        return {token for text in strings_in(value) for token in self._pattern.findall(text)}

    def escape(self, value: Any) -> Any:
        """A copy of `value` in which the tokenizer from `tokenizer_for_escaped_text` finds no special token."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def tokenizer_for_escaped_text(self) -> Any:
        """A copy of the tokenizer that removes the escapes after it has matched its special tokens."""
        from tokenizers import AddedToken, models, normalizers

        tokenizer = copy.deepcopy(self._tokenizer)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise UserError(
                "Keeping a special token's spelling as text, for --split_special_tokens or in an observation, needs a "
                "fast tokenizer, with a tokenizer.json. Give one, or drop the flag."
            )
        own_steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own_steps])
        for token in tokenizer.added_tokens_decoder.values():
            if token.normalized and token.content in self._texts:  # it would be matched once the escape is gone
                raw = AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                backend.add_tokens([raw])
        if self._with_all_tags and isinstance(backend.model, models.Unigram):
            # A Unigram model would find a special token among its own pieces. With an escape in it, it matches nothing.
            model = json.loads(backend.to_str())["model"]
            pieces = [(self.escape(piece), score) for piece, score in model["vocab"]]
            backend.model = models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
        return tokenizer
