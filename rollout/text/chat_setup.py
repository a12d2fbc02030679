"""What a run finds out about its chat template at start-up, and the tokens at which its sampling stops."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from os.path import isfile
from pathlib import Path
from typing import Any

from rollout.text.chat_template import PROBE_QUESTION, ChatTemplate, TemplateRefusal
from rollout.text.conversation import ConversationRenderer
from rollout.text.conversation_checks import ConversationChecker
from rollout.text.messages import to_messages
from rollout.text.rendered_prompts import RenderedPromptDetector
from rollout.text.template_abilities import TemplateAbilities
from rollout.text.template_text import any_of
from rollout.text.turn_ends import find_turn_ends
from rollout.text.turn_format import find_turn_format
from sharding import UserError

log = logging.getLogger("policy_zoo")

_MAX_CACHED_VARIANTS = 256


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


def with_eos_token(tokenizer: Any, token: str | None) -> Any:
    """A copy of a tokenizer with another EOS.

    Args:
        tokenizer: A Hugging Face tokenizer. It is not changed.
        token: One of its tokens, as text. With None, `tokenizer` itself is returned.
    """
    if token is None:
        return tokenizer
    if token not in tokenizer.get_vocab():
        raise UserError(f"--eos_token {token!r} is not in the tokenizer's vocabulary. Give one of its tokens.")
    if token not in tokenizer.get_added_vocab():
        log.warning(
            "--eos_token %r is an ordinary token. The saved tokenizer makes it a special one, and so splits text that "
            "holds it differently than this run does.",
            token,
        )
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = token
    return tokenizer


def end_tokens(tokenizer: Any, lm: Any) -> frozenset[int]:
    """The ids of all tokens that end a completion.

    Args:
        tokenizer: Its EOS token is one of them, and so are those with which its chat template ends a turn.
        lm: A Hugging Face model. The EOS tokens in its generation config are the others. Nothing else in that config
            affects training.
    """
    declared = lm.generation_config.eos_token_id
    if not isinstance(declared, list | tuple):
        declared = [declared]
    ids = {*declared, tokenizer.eos_token_id}
    if getattr(tokenizer, "chat_template", None):
        ids.update(tokenizer.convert_tokens_to_ids(list(find_turn_ends(ChatTemplate(tokenizer, {})).stop_tokens)))
    return frozenset(token for token in ids if token is not None)


class ChatSetup:
    """The chat template of a tokenizer, probed once. Raises UserError if it fails, or drops the system prompt.

    Args:
        tokenizer: A Hugging Face tokenizer that has a chat template.
        variables: For the template, without tools.
        system_prompt: The run's, or None.

    Attributes:
        stop_ids: The tokens that end the assistant's turn, with the tokenizer's EOS.
        stop_pattern: It matches the text of any of them.
        ends: How the template ends that turn.
        format: How the template opens that turn.
        checker: What renders prompts and answers.
        abilities: What the template can express of an episode.
        is_rendered: A callable that says whether a text has been through the template.
        writes_tools_as_text: Whether tools get the text format, and not the template's own.
    """

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any], system_prompt: str | None) -> None:
        template = ChatTemplate(tokenizer, variables)
        _require_working(template, system_prompt)
        self._tokenizer = tokenizer
        self._variables = dict(variables)
        self._row_variables: Mapping[str, Any] = {}
        self.writes_tools_as_text = False
        self._original = self
        self._variants: dict[str, ChatSetup] = {}
        self.ends = find_turn_ends(template)
        if self.ends.closing_text:
            log.warning(
                "The chat template ends a turn with %r, which is not a token of this tokenizer. Sampling cannot stop "
                "there, so given answers get the EOS after it.",
                self.ends.closing_text,
            )
        self.stop_pattern = any_of(self.ends.stop_tokens)
        self.stop_ids = frozenset(tokenizer.convert_tokens_to_ids(list(self.ends.stop_tokens)))
        self.format = find_turn_format(template)
        self.checker = ConversationChecker(ConversationRenderer(template, self.format, self.ends, self.stop_pattern))
        self.abilities = TemplateAbilities(self.checker)
        self.is_rendered = RenderedPromptDetector(template, self.format.header)

    def with_variables(self, variables: Mapping[str, Any]) -> ChatSetup:
        """A copy with a row's `variables` on top of the run's. The stop tokens stay, as the sampler has one set."""
        return self._variant(variables, self.writes_tools_as_text)

    def with_tools_as_text(self) -> ChatSetup:
        """A copy that writes tools, calls and results in the text format, whatever the template makes of them."""
        return self._variant(self._row_variables, writes_tools_as_text=True)

    def with_usable_tools(self) -> ChatSetup:
        """This, if the template can express tools, calls and results, and otherwise `with_tools_as_text`."""
        return self.with_tools_as_text() if self._original.abilities.tool_fault else self

    def _variant(self, variables: Mapping[str, Any], writes_tools_as_text: bool) -> ChatSetup:
        key = repr((variables, writes_tools_as_text))
        variant = self._variants.get(key)
        if variant is None:
            template = ChatTemplate(self._tokenizer, self._variables | dict(variables), writes_tools_as_text)
            variant = copy.copy(self._original)
            variant._row_variables = variables
            variant.writes_tools_as_text = writes_tools_as_text
            if writes_tools_as_text:  # a turn with calls then ends as any other
                variant.ends = replace(self.ends, after_call=self.ends.after_answer, unwritten_call_closing=None)
            variant.format = find_turn_format(template)
            renderer = ConversationRenderer(template, variant.format, variant.ends, self.stop_pattern)
            variant.checker = ConversationChecker(renderer)
            variant.abilities = TemplateAbilities(variant.checker)
            if len(self._variants) < _MAX_CACHED_VARIANTS:
                self._variants[key] = variant
        return variant

    def split_off_stop(self, answer: str) -> tuple[str, str]:
        """The text `answer` without the stop token that it may end with, and the stop token that it is to end with."""
        for token in self.ends.stop_tokens:
            if answer.rstrip().endswith(token):
                return answer.rstrip().removesuffix(token), token
        return answer, self.ends.after_answer or ""

    def shapes_the_answer(self, prompt: str) -> bool:
        """Whether an answer to the rendered `prompt` needs markup of its own, such as a closing think tag."""
        up_to_header, _ = self.format.split_prefill(prompt)
        return bool(self.format.reasoning_start) and self.is_rendered.ends_with_header(up_to_header)


def warn_of_unused_variables(tokenizer: Any, variables: Mapping[str, Any]) -> None:
    """Warn if the chat template of `tokenizer` does not mention one of `variables`."""
    template = str(tokenizer.chat_template or "")
    unused = [name for name in variables if name not in template and name != "strftime_now"]
    if unused:
        log.warning("--chat_template_kwargs has %r, which the chat template does not use.", unused[0])


def _require_working(template: ChatTemplate, system_prompt: str | None) -> None:
    system = to_messages(system_prompt, "system") if system_prompt else []
    try:
        text = template.render([*system, PROBE_QUESTION], add_generation_prompt=True)
    except TemplateRefusal as error:
        raise UserError(
            f"The chat template fails: {error}. Check --chat_template, its kwargs and --system_prompt."
        ) from error
    has_no_effect = text == template.probe([PROBE_QUESTION], add_generation_prompt=True)
    if text and system_prompt and has_no_effect and system_prompt.strip() not in text:  # it may be the default one
        raise UserError("The chat template leaves the system prompt out. Drop --system_prompt, or give another.")
