"""Turning prompts and answers into token ids. This happens once: the Rollout and the trainer both work on the ids."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from os.path import isfile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rollout.groups import Text
from rollout.text.cached_tokenizer import CachedTokenizer
from rollout.text.messages import Messages
from rollout.text.rows import Row, VerbatimPrompt, common_prefix_length
from sharding import UserError, first_line

log = logging.getLogger("policy_zoo")

_THINK_START = "<think>"
_THINK_END = "</think>"
_PROBE_TEXT = "a"  # what is encoded or rendered to see what the tokenizer or the template puts around a text


def with_chat_template(tokenizer: Any, template: str | None) -> Any:
    """A copy of a tokenizer with another chat template.

    Args:
        tokenizer: A Hugging Face tokenizer. It is not changed.
        template: A Jinja template, or the path of a file that holds one. With None, `tokenizer` itself is returned.
    """
    if template is None:
        return tokenizer
    if isfile(template):
        template = Path(template).read_text("utf-8-sig", errors="replace")
    if "{{" not in template or "messages" not in template:
        raise UserError(f"--chat_template {template[:60]!r} is no file, and no template of `messages`. Give either.")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


def end_tokens(tokenizer: Any, lm: Any) -> frozenset[int]:
    """The ids of all tokens that end a completion.

    Args:
        tokenizer: Its EOS token is one of them.
        lm: A Hugging Face model. The EOS tokens in its generation config are the others. Nothing else in that config
            affects training.
    """
    declared = lm.generation_config.eos_token_id
    if not isinstance(declared, list | tuple):
        declared = [declared]
    return frozenset(token for token in [*declared, tokenizer.eos_token_id] if token is not None)


class Encoder:
    """Turns prompts and answers into token ids, applying the chat template, and turns completions back into text.

    A prompt or an answer is either plain text, or a list of chat messages such as `{"role": "user", "content": "Hi"}`.
    Messages always go through the chat template.

    Args:
        tokenizer: A Hugging Face tokenizer. It is kept as `self.tokenizer`.
        prompt_format: What happens to a plain-text prompt. `chat` makes it a user turn, and `plain` leaves it as it is.
            `auto` makes it a user turn if the tokenizer has a chat template that the text has not been through yet.
        system_prompt: The system prompt for all prompts that have none of their own. It becomes a system turn, or goes
            before plain text with a blank line between the two.
        template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_format: str = "auto",
        system_prompt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.prompt_format = prompt_format
        self._system_prompt = system_prompt
        self._template_kwargs = dict(template_kwargs or {})
        self._tokenize = CachedTokenizer(tokenizer)
        self._ids_skipped_in_decode = _special_ids_except_think_tags(tokenizer)
        self._check_template()
        self._bos_ids = self._find_bos_ids()
        self._assistant_header = ""
        if tokenizer.chat_template and prompt_format == "auto":
            self._assistant_header = self._find_assistant_header()

    def for_row(self, row: Row) -> Encoder:
        """An Encoder with the system prompt, tools and template variables of `row`, which override this one's."""
        system_prompt = row.system
        variables = row.template_variables
        if not system_prompt and not variables:
            return self
        encoder = copy.copy(self)
        encoder._system_prompt = system_prompt or self._system_prompt
        encoder._template_kwargs = self._template_kwargs | variables
        return encoder

    def prompt(self, prompt: Text) -> list[int]:
        """The token ids of `prompt`, ready for the model to continue.

        Chat messages get the template's generation prompt. If the last message is the assistant's, it is left open
        instead, so that the model continues that turn.
        """
        if isinstance(prompt, str) and not self._becomes_user_turn(prompt):
            return self._tokenize_with_bos(self._text_with_system_prompt(prompt))
        messages = self._messages_with_system_prompt(prompt)
        continues_turn = messages[-1]["role"] == "assistant"
        text = self._render(messages, add_generation_prompt=not continues_turn, continue_final_message=continues_turn)
        return self._tokenize(text)

    def answers(self, prompt: Text, answers: Sequence[Text]) -> tuple[list[int], list[list[int]]]:
        """The token ids of a prompt and of given answers to it, such as a preference pair.

        Each answer is tokenized together with the prompt, as the model would see it. A token that spans the boundary
        goes to the answers, so that all of them share the same prompt ids.

        Args:
            prompt: Plain text or chat messages.
            answers: Each is plain text or chat messages. If any is messages, the chat template is applied to all.

        Returns:
            The prompt's ids, and for each answer its ids, including the end token.
        """
        texts = [answer for answer in answers if isinstance(answer, str)]
        if isinstance(prompt, str) and not self._becomes_user_turn(prompt) and len(texts) == len(answers):
            prompt = self._text_with_system_prompt(prompt)
            prompt_ids = self._tokenize_with_bos(prompt)
            sequences = [self._with_eos(self._tokenize_with_bos(prompt + text)) for text in texts]
            if common_prefix_length(prompt_ids, *sequences) == 0:
                # No prompt token would be left to predict the answers' first token from, so tokenize them separately.
                return prompt_ids, [self._with_eos(self._tokenize(text)) for text in texts]
        else:
            messages = self._messages_with_system_prompt(prompt)
            prompt_ids = self.prompt(messages)
            sequences = [self._tokenize(self._render(_append_answer(messages, answer))) for answer in answers]
        boundary = common_prefix_length(prompt_ids, *sequences)
        return prompt_ids[:boundary], [sequence[boundary:] for sequence in sequences]

    def decode(self, ids: Sequence[int], prompt_ids: Sequence[int] = ()) -> str:
        """The text of a completion, without special tokens other than `<think>` and `</think>`.

        Args:
            ids: The completion's token ids.
            prompt_ids: Its prompt's. If the prompt ends with `<think>`, as some chat templates make it, the text starts
                with that tag, so that a reward function sees both tags.
        """
        text = self._decode(ids)
        prompt_ending = self._decode(prompt_ids[-16:])
        if prompt_ending.rstrip().endswith(_THINK_START):
            return prompt_ending[prompt_ending.rindex(_THINK_START) :] + text
        return text

    def is_rendered(self, prompt: Text) -> bool:
        """Whether `prompt` is text that has already been through the chat template. Only `auto` format detects this."""
        return isinstance(prompt, str) and bool(self._assistant_header) and self._assistant_header in prompt

    def _check_template(self) -> None:
        """Raise UserError if the chat template fails, or drops the system prompt."""
        template = str(self.tokenizer.chat_template or "")
        unused = [name for name in self._template_kwargs if name not in template and name != "strftime_now"]
        if unused:
            log.warning("--chat_template_kwargs has %r, which the chat template does not use.", unused[0])
        if not template:
            return
        try:
            text = self._render(self._messages_with_system_prompt(_PROBE_TEXT), add_generation_prompt=True)
        except TemplateError as error:
            raise UserError(
                f"The chat template fails: {error}. Check --chat_template, its kwargs and --system_prompt."
            ) from error
        if text and self._system_prompt and self._system_prompt.strip() not in text:
            raise UserError("The chat template leaves the system prompt out. Drop --system_prompt, or give another.")

    def _find_bos_ids(self) -> list[int]:
        """What the tokenizer puts before plain text, such as BOS. What it puts after does not belong in a prompt."""
        bare_ids = self._tokenize(_PROBE_TEXT)
        with_special_ids = self.tokenizer.encode(_PROBE_TEXT)
        if bare_ids and bare_ids[0] in with_special_ids:
            return with_special_ids[: with_special_ids.index(bare_ids[0])]
        return []

    def _find_assistant_header(self) -> str:
        """The text with which the template opens the assistant's turn. A prompt that contains it is rendered."""
        messages = _to_messages(_PROBE_TEXT, "user")
        without_header = self._render(messages)
        with_header = self._render(messages, add_generation_prompt=True)
        header = with_header[common_prefix_length(without_header, with_header) :].strip()
        if not header[:1].isalpha():
            return header
        # A header of ordinary words needs the template's separator before it, or `Shop Assistant:` would match.
        before_header = with_header[: with_header.rindex(header)]
        separator = before_header[-2:].rpartition(_PROBE_TEXT)[2]
        return separator + header

    def _becomes_user_turn(self, text: str) -> bool:
        if isinstance(text, VerbatimPrompt):
            return False
        if self.prompt_format != "auto":
            return self.prompt_format == "chat"
        return bool(self.tokenizer.chat_template) and not self.is_rendered(text)

    def _messages_with_system_prompt(self, prompt: Text) -> Messages:
        messages = _to_messages(prompt, "user")
        has_system_turn = messages[0]["role"] in ("system", "developer")
        if self._system_prompt and not has_system_turn:
            return _to_messages(self._system_prompt, "system") + messages
        return messages

    def _text_with_system_prompt(self, prompt: str) -> str:
        if self._system_prompt and not self.is_rendered(prompt):
            return f"{self._system_prompt}\n\n{prompt}"
        return prompt

    def _render(self, messages: Messages, **options: bool) -> str:
        """Apply the chat template. If it rejects the messages, this raises TemplateError."""
        if not self.tokenizer.chat_template:
            raise UserError(
                "The prompts are chat turns, but the tokenizer has no chat template. "
                "Use plain-text rows without --prompt_format chat, or give --chat_template."
            )
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **self._template_kwargs, **options)
        except (TypeError, ValueError) as error:
            raise TemplateError(first_line(error)) from error

    def _tokenize_with_bos(self, text: str) -> list[int]:
        ids = self._tokenize(text)
        has_bos = ids[: len(self._bos_ids)] == self._bos_ids
        return ids if has_bos else self._bos_ids + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise UserError("The tokenizer has no end token to close an answer with. Set its eos_token.")
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def _decode(self, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self._ids_skipped_in_decode]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)


def _special_ids_except_think_tags(tokenizer: Any) -> set[int]:
    texts = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    special_ids = {*texts, *tokenizer.all_special_ids}
    return {token_id for token_id in special_ids if texts.get(token_id) not in (_THINK_START, _THINK_END)}


def _to_messages(text: Text, role: str) -> Messages:
    """Plain text as one message with this role. Messages are returned as they are."""
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def _append_answer(messages: Messages, answer: Text) -> Messages:
    """The prompt's messages, followed by the answer's."""
    first, *rest = _to_messages(answer, "assistant")
    if messages[-1]["role"] == first["role"] == "assistant":  # the answer continues the turn that the prompt began
        continued = first | {"content": messages[-1]["content"] + first["content"]}
        return [*messages[:-1], continued, *rest]
    return [*messages, first, *rest]
