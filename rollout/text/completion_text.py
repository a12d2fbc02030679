"""Turning a sampled completion back into the text that the rewards see."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rollout.text.chat_setup import ChatSetup
from rollout.text.reasoning import THINK_END, THINK_START
from rollout.text.template_text import any_of, with_any_spacing
from rollout.text.turn_format import TurnFormat

_PROMPT_ENDING_TOKENS = 16


class CompletionDecoder:
    """A callable that decodes a completion without special tokens, and with its reasoning between think tags.

    Args:
        tokenizer: A Hugging Face tokenizer.
        chat: Its chat template, if it has one.
    """

    def __init__(self, tokenizer: Any, chat: ChatSetup | None) -> None:
        self._tokenizer = tokenizer
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        think_tags = {index for index, text in special.items() if text in (THINK_START, THINK_END)}
        self._skipped_ids = {*special, *tokenizer.all_special_ids, *(chat.stop_ids if chat else ())} - think_tags
        self._closing_text = chat.ends.closing_text if chat else ""

        self._markup = None
        if chat and chat.format.reasoning_end.strip() and THINK_END not in chat.format.reasoning_end:
            self._markup = _ReasoningMarkup(chat.format)

    def __call__(self, ids: Sequence[int], prompt_ids: Sequence[int]) -> str:
        ending_ids = prompt_ids[-_PROMPT_ENDING_TOKENS:]
        if self._markup:
            translated = self._markup.with_think_tags(self.with_markup(ids), self.with_markup(ending_ids))
            if translated is not None:
                return self.without_markup(translated)

        text = self._decode_text(ids).removesuffix(self._closing_text)
        prompt_ending = self._decode_text(ending_ids)
        if prompt_ending.rstrip().endswith(THINK_START):
            return prompt_ending[prompt_ending.rindex(THINK_START) :] + text
        return text

    def is_special(self, token: int | None) -> bool:
        """Whether `token` is one of those that a completion's text leaves out."""
        return token in self._skipped_ids

    def without_markup(self, text: str) -> str:
        """`text` without the special tokens that it spells."""
        return self._skipped_text.sub("", text)

    @cached_property
    def _skipped_text(self) -> re.Pattern[str]:
        return any_of(self._tokenizer.convert_ids_to_tokens(list(self._skipped_ids)))

    def with_markup(self, ids: Sequence[int]) -> str:
        """The text of all of `ids`, with their special tokens."""
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _decode_text(self, ids: Sequence[int]) -> str:
        return self.with_markup([token for token in ids if token not in self._skipped_ids])


class _ReasoningMarkup:
    """A model's own markup for reasoning. Just dropping gpt-oss's would give `analysisThink.assistantfinalLisbon`.

    A turn is read as parts with a separator between them. For gpt-oss, each part is a message on a channel.
    """

    def __init__(self, turn_format: TurnFormat) -> None:
        self._format = turn_format
        self._separator = with_any_spacing(turn_format.reasoning_end.removesuffix(turn_format.answer_start))
        self._reasoning_start = with_any_spacing(turn_format.reasoning_start)
        # `<|channel|>final<|message|>` names the channel, and then ends the part's header. More may come between.
        answer_start = turn_format.answer_start.strip()
        last_tag = max(answer_start.rfind("<"), 0)
        self._answer_channel = with_any_spacing(answer_start[:last_tag] or answer_start)
        self._header_end = answer_start[last_tag:]

    def with_think_tags(self, text: str, prompt_ending: str) -> str | None:
        """`text` with think tags in place of this markup, or None if it has none of it."""
        _, prefill = self._format.split_prefill(prompt_ending)
        if self._format.thinking_after(prefill) == "opened":
            text = prefill + text
        parts = self._separator.split(text)
        reasoning = []
        answers = []
        others = []
        for part in parts:
            start = self._reasoning_start.match(part.lstrip())
            if start:
                reasoning.append(part.lstrip()[start.end() :])
            elif self._answer_channel.match(part.lstrip()):
                answers.append(part.partition(self._header_end)[2])
            else:  # a tool call, or the answer of a model that does not mark it
                others.append(part.replace(self._header_end, " ") if self._header_end else part)
        if len(parts) == 1 and others:
            return None

        if answers:
            reasoning += others
        answer = "\n".join(answers or others)
        if not reasoning:
            return answer
        is_closed = bool(answers or others)
        return THINK_START + "\n".join(reasoning) + (THINK_END + answer if is_closed else "")
