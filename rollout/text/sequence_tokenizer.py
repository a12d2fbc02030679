"""The last step of encoding: from the final text of a prompt and its answers to ids, within the length limits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from rollout.groups import Completion
from rollout.text.cached_tokenizer import CachedTokenizer
from rollout.text.chat_template import TemplateRefusal
from rollout.text.conversation import AnswerSegment
from rollout.text.observations import ObservationTokenizer
from rollout.text.rows import DropRow
from rollout.text.template_text import common_prefix_length
from sharding import UserError


class SequenceTokenizer:
    """Tokenizes prompts and answers. Of a text that is far beyond a limit, it reads only the start.

    Args:
        tokenizer: A Hugging Face tokenizer.
        context_length: The most tokens that the model takes.
        max_prompt_length: A lower limit for prompts, or None.

    Attributes:
        observations: What tokenizes the text between an episode's turns.
    """

    def __init__(self, tokenizer: Any, context_length: int, max_prompt_length: int | None) -> None:
        self._tokenize = CachedTokenizer(tokenizer)
        self.observations = ObservationTokenizer(tokenizer, self._tokenize)
        self._context_length = context_length
        self._max_prompt_length = max_prompt_length
        self._eos_id = tokenizer.eos_token_id

        # What the tokenizer puts before plain text, such as BOS. What it puts after does not belong in a prompt.
        bare_ids = self._tokenize("a")
        with_special_ids = tokenizer.encode("a")
        has_text = bool(bare_ids) and bare_ids[0] in with_special_ids
        self._bos_ids = with_special_ids[: with_special_ids.index(bare_ids[0])] if has_text else []

    @property
    def gains_from_threads(self) -> bool:
        """Whether most of the text so far was tokenized without the GIL."""
        return self._tokenize.characters_in_full >= self._tokenize.characters_by_word

    def require_room(self, text: str) -> None:
        """Drop the row if `text`, which is in its prompt, is far too long to be worth tokenizing."""
        if self._max_prompt_length and self._tokenize.start_beyond(text, self._max_prompt_length):
            raise DropRow(f"the prompt is longer than --max_prompt_length {self._max_prompt_length}")
        if self._tokenize.start_beyond(text, self._context_length):
            raise DropRow(f"the prompt is longer than the model's context of {self._context_length}")

    def chat_prompt(self, text: str) -> list[int]:
        """The ids of a prompt to which the chat template has given all of its special tokens."""
        self.require_room(text)
        return self._tokenize(text)

    def chat_text(self, text: str) -> list[int]:
        """The ids of a whole conversation, as the chat template has written it."""
        return self._tokenize(text)

    def plain_prompt(self, text: str) -> list[int]:
        """The ids of a prompt in plain text, with exactly one BOS if the tokenizer uses one."""
        return self._with_bos(self.chat_prompt(text))

    def chat_answer(self, prompt: str, segments: Sequence[AnswerSegment], stop_ids: Collection[int]) -> Completion:
        """The ids and the mask of the `segments` that follow `prompt`. Each trained one ends with one of `stop_ids`."""
        ids: list[int] = []
        mask: list[bool] = []
        context = prompt
        for segment in segments:
            start = self._tokenize.start_beyond(segment.text, self._context_length)
            segment_ids = self._tokenize.continuation(context, start or segment.text)
            ids += segment_ids
            mask += [segment.is_trained] * len(segment_ids)
            if start:
                return Completion(ids, mask, finished=False)
            if segment.is_trained and not (segment_ids and segment_ids[-1] in stop_ids):
                raise TemplateRefusal(f"the tokenizer makes no stop token of the end of {segment.text[-30:]!r}")
            context = segment.text or context
        return Completion(ids, mask)

    def plain_answers(self, prompt: str, texts: Sequence[str]) -> tuple[list[int], list[Completion]]:
        """The ids of `prompt`, and of each of `texts` with the EOS. A token across the boundary goes to the answers."""
        prompt_ids = self.plain_prompt(prompt)
        starts = [self._tokenize.start_beyond(text, self._context_length) for text in texts]
        texts = [start or text for start, text in zip(starts, texts, strict=True)]
        sequences = [self._with_bos(self._tokenize(prompt + text)) for text in texts]
        boundary = common_prefix_length(prompt_ids, *sequences)
        if boundary:
            prompt_ids = prompt_ids[:boundary]
            answers = [sequence[boundary:] for sequence in sequences]
        else:  # no prompt token would be left to predict the answers' first token from
            answers = [self._tokenize(text) for text in texts]
        return prompt_ids, [
            Completion(ids, finished=False) if start else Completion(self._with_eos(ids))
            for start, ids in zip(starts, answers, strict=True)
        ]

    def document(self, text: str) -> tuple[list[int], Completion]:
        """The first id of a whole `text`, and the others with the EOS."""
        start = self._tokenize.start_beyond(text, self._context_length)
        ids = self._with_bos(self._tokenize(start or text))
        if not start:
            ids = self._with_eos(ids)
        return ids[:1], Completion(ids[1:], finished=not start)

    def _with_bos(self, ids: list[int]) -> list[int]:
        has_bos = ids[: len(self._bos_ids)] == self._bos_ids
        return ids if has_bos else self._bos_ids + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        if self._eos_id is None:
            raise UserError("The tokenizer has no end token to close an answer with. Set its eos_token.")
        return ids if ids[-1:] == [self._eos_id] else [*ids, self._eos_id]
