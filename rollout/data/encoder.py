"""Text to token ids. This happens once: the sampler and the trainer both work on the ids."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from rollout.groups import Text
from sharding import UserError


def _common_length(*sequences: Sequence[Any]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))


def _messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


class Encoder:
    """`prompt_format` says whether plain text becomes a user turn: `chat`, `plain`, or `auto` if there's a template."""

    def __init__(self, tokenizer: Any, prompt_format: str = "auto") -> None:
        self.tokenizer = tokenizer
        self.prompt_format = prompt_format
        bare, full = self._ids("a"), tokenizer.encode("a")
        # What the tokenizer puts before plain text, such as BOS. What it puts after has no place in a prompt.
        self._opening = full[: full.index(bare[0])] if bare and bare[0] in full else []
        self._reply_header = ""
        if tokenizer.chat_template and prompt_format == "auto":
            turn = _messages("a", "user")
            closed, opened = self._render(turn), self._render(turn, add_generation_prompt=True)
            header = opened[_common_length(closed, opened) :].strip()
            # A header of plain words needs the template's separator before it, or `Shop Assistant:` would be one.
            before = opened[: opened.rindex(header)][-2:].rpartition("a")[2] if header[:1].isalpha() else ""
            self._reply_header = before + header

    def prompt(self, prompt: Text) -> list[int]:
        """The ids from which the model is to continue."""
        if isinstance(prompt, str) and not self._becomes_turn(prompt):
            return self._plain_ids(prompt)
        messages = _messages(prompt, "user")
        begun = messages[-1]["role"] == "assistant"
        return self._ids(self._render(messages, add_generation_prompt=not begun, continue_final_message=begun))

    def answers(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[list[int]]]:
        """The ids of a prompt and of given answers to it, each with its end token.

        Each answer is tokenized together with the prompt, as the model would meet it. Where a token spans the
        boundary, it goes to the answers, so that they all share the same prompt ids.
        """
        texts = [answer for answer in answers if isinstance(answer, str)]
        if isinstance(prompt, str) and not self._becomes_turn(prompt) and len(texts) == len(answers):
            start = self._plain_ids(prompt)
            wholes = [self._ended(self._plain_ids(prompt + text)) for text in texts]
            if _common_length(start, *wholes) == 0:  # nothing would be left to predict the first token from
                return start, [self._ended(self._ids(text)) for text in texts]
        else:
            messages = _messages(prompt, "user")
            start = self.prompt(messages)
            wholes = [self._ids(self._render(self._dialogue(messages, answer))) for answer in answers]
        shared = _common_length(start, *wholes)
        return start[:shared], [whole[shared:] for whole in wholes]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def is_rendered(self, prompt: Text) -> bool:
        """Whether a plain-text prompt has already been through the chat template."""
        return isinstance(prompt, str) and bool(self._reply_header) and self._reply_header in prompt

    def _becomes_turn(self, text: str) -> bool:
        if self.prompt_format != "auto":
            return self.prompt_format == "chat"
        return bool(self.tokenizer.chat_template) and not self.is_rendered(text)

    def _dialogue(self, messages: list[dict[str, Any]], answer: Text) -> list[dict[str, Any]]:
        first, *rest = _messages(answer, "assistant")
        if messages[-1]["role"] == first["role"] == "assistant":  # the answer continues the turn that the prompt began
            return [*messages[:-1], first | {"content": messages[-1]["content"] + first["content"]}, *rest]
        return [*messages, first, *rest]

    def _render(self, messages: list[dict[str, Any]], **options: bool) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(
                "The prompts are chat turns, but the tokenizer has no chat template. "
                "Use plain-text rows without --prompt_format chat, or a tokenizer that has a template."
            )
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _plain_ids(self, text: str) -> list[int]:
        ids = self._ids(text)
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _ended(self, ids: list[int]) -> list[int]:
        if (end := self.tokenizer.eos_token_id) is None:
            raise UserError("The tokenizer has no end token to close an answer with. Set its eos_token.")
        return ids if ids[-1:] == [end] else [*ids, end]


def end_tokens(tokenizer: Any, lm: Any) -> frozenset[int]:
    """Every token that ends a completion. Nothing else in the model's generation settings affects training."""
    declared = lm.generation_config.eos_token_id
    tokens = [*(declared if isinstance(declared, list | tuple) else [declared]), tokenizer.eos_token_id]
    return frozenset(token for token in tokens if token is not None)
