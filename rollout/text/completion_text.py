"""Turning a sampled completion back into the text that the rewards see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rollout.text.reasoning import THINK_END, THINK_START
from rollout.text.template_text import any_of, with_any_spacing
from rollout.text.turn_format import TurnFormat

_PROMPT_ENDING_TOKENS = 16


class CompletionDecoder:
    """A callable that decodes a completion without special tokens, and with its reasoning between think tags.

    Args:
        tokenizer: A Hugging Face tokenizer.
        turn_format: That of its chat template, if it has one. A model with other markup for its reasoning, such as
            gpt-oss with its channels, would otherwise give `analysisThink.assistantfinalLisbon`.
    """

    def __init__(self, tokenizer: Any, turn_format: TurnFormat | None) -> None:
        self._tokenizer = tokenizer
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        think_tags = {index for index, text in special.items() if text in (THINK_START, THINK_END)}
        self._skipped_ids = {*special, *tokenizer.all_special_ids} - think_tags

        self._has_own_markup = False
        if turn_format and turn_format.reasoning_end.strip() and THINK_END not in turn_format.reasoning_end:
            self._has_own_markup = True
            self._skipped_text = any_of(text for index, text in special.items() if index not in think_tags)
            self._reasoning_start = with_any_spacing(turn_format.reasoning_start)
            self._reasoning_end = with_any_spacing(turn_format.reasoning_end)
            self._answer_start = with_any_spacing(turn_format.answer_start)

    def __call__(self, ids: Sequence[int], prompt_ids: Sequence[int]) -> str:
        ending_ids = prompt_ids[-_PROMPT_ENDING_TOKENS:]
        if self._has_own_markup:
            translated = self._with_think_tags(self._decode_all(ids), self._decode_all(ending_ids))
            if translated is not None:
                return self._skipped_text.sub("", translated)

        text = self._decode_text(ids)
        prompt_ending = self._decode_text(ending_ids)
        if prompt_ending.rstrip().endswith(THINK_START):
            return prompt_ending[prompt_ending.rindex(THINK_START) :] + text
        return text

    def _with_think_tags(self, text: str, prompt_ending: str) -> str | None:
        """`text` with think tags in place of the model's own markup, or None if it has none of that."""
        text = text.lstrip()
        start = self._reasoning_start.match(text)
        reasoning, *answers = self._reasoning_end.split(text[start.end() :] if start else text)
        if answers:
            return THINK_START + reasoning + THINK_END + "\n".join(answers)
        prompt_opens_it = self._reasoning_start.split(prompt_ending.rstrip())[1:][-1:] == [""]
        if start or prompt_opens_it:
            return THINK_START + reasoning
        answer_start = self._answer_start.match(text)
        return text[answer_start.end() :] if answer_start else None

    def _decode_all(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _decode_text(self, ids: Sequence[int]) -> str:
        return self._decode_all([token for token in ids if token not in self._skipped_ids])
