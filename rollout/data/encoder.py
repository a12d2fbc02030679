"""Text to token ids. This happens once: the sampler and the trainer both work on the ids."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from os.path import isfile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rollout.data.rows import Row, Verbatim, common_length
from rollout.data.tokens import TextTokens
from rollout.groups import Text
from sharding.errors import UserError, first_line

log = logging.getLogger("policy_zoo")

_THINK = ("<think>", "</think>")


def _messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def with_template(tokenizer: Any, template: str | None) -> Any:
    """A copy of the tokenizer with this template, or the one in this file."""
    if template is None:
        return tokenizer
    if isfile(template):
        template = Path(template).read_text("utf-8-sig", errors="replace")
    if "{{" not in template or "messages" not in template:
        raise UserError(f"--chat_template {template[:60]!r} is no file, and no template of `messages`. Give either.")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


class Encoder:
    """`prompt_format` says whether plain text becomes a user turn: `chat`, `plain`, or `auto` if there's a template."""

    def __init__(
        self,
        tokenizer: Any,
        prompt_format: str = "auto",
        system_prompt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.prompt_format = prompt_format
        self._system = system_prompt
        self._template_kwargs = dict(template_kwargs or {})
        self._ids = TextTokens(tokenizer)
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._unseen = {index for index in {*special, *tokenizer.all_special_ids} if special.get(index) not in _THINK}
        self._check_template()
        bare, full = self._ids("a"), tokenizer.encode("a")
        # What the tokenizer puts before plain text, such as BOS. What it puts after has no place in a prompt.
        self._opening = full[: full.index(bare[0])] if bare and bare[0] in full else []
        self._reply_header = ""
        if tokenizer.chat_template and prompt_format == "auto":
            turn = _messages("a", "user")
            closed, opened = self._render(turn), self._render(turn, add_generation_prompt=True)
            header = opened[common_length(closed, opened) :].strip()
            # A header of plain words needs the template's separator before it, or `Shop Assistant:` would be one.
            before = opened[: opened.rindex(header)][-2:].rpartition("a")[2] if header[:1].isalpha() else ""
            self._reply_header = before + header

    def for_row(self, row: Row) -> Encoder:
        """With the row's own system prompt, tools and template variables."""
        system, variables = row.system, row.template_variables
        if not system and not variables:
            return self
        encoder = copy.copy(self)
        encoder._system, encoder._template_kwargs = system or self._system, self._template_kwargs | variables
        return encoder

    def prompt(self, prompt: Text) -> list[int]:
        """The ids from which the model is to continue."""
        if isinstance(prompt, str) and not self._becomes_turn(prompt):
            return self._plain_ids(self._plain_text(prompt))
        messages = self._turns(prompt)
        begun = messages[-1]["role"] == "assistant"
        return self._ids(self._render(messages, add_generation_prompt=not begun, continue_final_message=begun))

    def answers(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[list[int]]]:
        """The ids of a prompt and of given answers to it, each with its end token.

        Each answer is tokenized together with the prompt, as the model would meet it. Where a token spans the
        boundary, it goes to the answers, so that they all share the same prompt ids.
        """
        texts = [answer for answer in answers if isinstance(answer, str)]
        if isinstance(prompt, str) and not self._becomes_turn(prompt) and len(texts) == len(answers):
            prompt = self._plain_text(prompt)
            start = self._plain_ids(prompt)
            wholes = [self._ended(self._plain_ids(prompt + text)) for text in texts]
            if common_length(start, *wholes) == 0:  # nothing would be left to predict the first token from
                return start, [self._ended(self._ids(text)) for text in texts]
        else:
            messages = self._turns(prompt)
            start = self.prompt(messages)
            wholes = [self._ids(self._render(self._dialogue(messages, answer))) for answer in answers]
        shared = common_length(start, *wholes)
        return start[:shared], [whole[shared:] for whole in wholes]

    def decode(self, ids: Sequence[int], prompt_ids: Sequence[int] = ()) -> str:
        """Without special tokens but for think tags. A `<think>` that ends `prompt_ids` is put before it."""
        text, before = (
            self.tokenizer.decode([i for i in part if i not in self._unseen], clean_up_tokenization_spaces=False)
            for part in (ids, prompt_ids[-16:])
        )
        return before[before.rindex(_THINK[0]) :] + text if before.rstrip().endswith(_THINK[0]) else text

    def is_rendered(self, prompt: Text) -> bool:
        """Whether a plain-text prompt has already been through the chat template."""
        return isinstance(prompt, str) and bool(self._reply_header) and self._reply_header in prompt

    def _check_template(self) -> None:
        template = str(self.tokenizer.chat_template or "")
        if unused := [name for name in self._template_kwargs if name not in template and name != "strftime_now"]:
            log.warning("--chat_template_kwargs has %r, which the chat template does not use.", unused[0])
        try:
            text = self._render(self._turns("a"), add_generation_prompt=True) if template else None
        except TemplateError as error:
            raise UserError(
                f"The chat template fails: {error}. Check --chat_template, its kwargs and --system_prompt."
            ) from error
        if text and self._system and self._system.strip() not in text:
            raise UserError("The chat template leaves the system prompt out. Drop --system_prompt, or give another.")

    def _turns(self, prompt: Text) -> list[dict[str, Any]]:
        messages = _messages(prompt, "user")
        has_own = messages[0]["role"] in ("system", "developer")
        return _messages(self._system, "system") + messages if self._system and not has_own else messages

    def _plain_text(self, prompt: str) -> str:
        return f"{self._system}\n\n{prompt}" if self._system and not self.is_rendered(prompt) else prompt

    def _becomes_turn(self, text: str) -> bool:
        if isinstance(text, Verbatim):
            return False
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
                "Use plain-text rows without --prompt_format chat, or give --chat_template."
            )
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **self._template_kwargs, **options)
        except (TypeError, ValueError) as error:
            raise TemplateError(first_line(error)) from error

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
