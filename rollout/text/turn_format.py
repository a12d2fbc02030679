"""How a chat template opens the assistant's turn, and where it puts the reasoning."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from rollout.text.chat_template import (
    ANSWER,
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_TOOLS,
    QUESTION,
    ChatTemplate,
    placeholder,
)
from rollout.text.messages import REASONING_FIELDS, Message
from rollout.text.reasoning import THINK_END, THINK_START
from rollout.text.template_text import after, between, shared_markup

Thinking = Literal["opened", "closed", "optional"]

_REASONING = placeholder("reasoning")
# For templates that show these tags, but do not write reasoning from a field of the message.
_KNOWN_TAGS = (
    (f"{THINK_START}\n", f"\n{THINK_END}\n\n"),
    ("<|channel>thought\n", "\n<channel|>"),
    ("[THINK]", "[/THINK]"),
)
_FROM_A_THINK_TAG = re.compile(r"</?think>.*", re.DOTALL)
_OPENING_TAG = re.compile(r"<(\w+)>\s*")
_MAX_PREFILL_CHARACTERS = 100


@dataclass(frozen=True)
class TurnFormat:
    """The markup in an assistant turn, up to its content.

    Attributes:
        header: All that lies between the user's text and the assistant's turn, such as `<|im_end|>...assistant`.
        prefill: What the generation prompt adds to the header, such as `<think>`, which a stored turn may lack.
        answer_start: What the model writes before an answer that has no reasoning, such as gpt-oss's `final` channel.
        reasoning_start: What comes before reasoning. It is empty if the template knows of none.
        reasoning_end: What lies between the reasoning and the answer.
        field_of_answer: The field of a message from which the template takes the reasoning, or None.
        field_of_call: The same for a message with tool calls.
    """

    header: str
    prefill: str
    answer_start: str
    reasoning_start: str
    reasoning_end: str
    field_of_answer: str | None
    field_of_call: str | None

    def reasoning_field(self, message: Message) -> str | None:
        """The field from which the template takes the reasoning of `message`, or None."""
        return self.field_of_call if "tool_calls" in message else self.field_of_answer

    def split_prefill(self, generation_prompt: str) -> tuple[str, str]:
        """`generation_prompt` up to the end of its header, and the rest.

        That need not be `prefill`: a tool's result, or `/no_think` in a message, may change what the template writes.
        """
        prefill = self.prefill if generation_prompt.endswith(self.prefill) else ""
        if self.reasoning_start:
            tags = self._tags_at_end.search(generation_prompt[-_MAX_PREFILL_CHARACTERS:])
            if tags and len(tags[0]) > len(prefill):
                prefill = tags[0]
        return generation_prompt.removesuffix(prefill), prefill

    @cached_property
    def _tags_at_end(self) -> re.Pattern[str]:
        start = re.escape(self.reasoning_start.strip())
        end = re.escape(self.reasoning_end.strip())
        return re.compile(rf"(?:{start}\s*(?:{end}\s*)?|{end}\s*)\Z")

    def thinking_after(self, prefill: str) -> Thinking:
        """Whether `prefill` has opened the reasoning, has closed it already, or leaves it to the model."""
        if self.reasoning_start and prefill.rstrip().endswith(self.reasoning_start.strip()):
            return "opened"
        if self.reasoning_end and self.reasoning_end.strip() in prefill:
            return "closed"
        return "optional"


def find_turn_format(template: ChatTemplate) -> TurnFormat:
    """Render short conversations of placeholders, and read the markup off them."""
    generation_prompt = after(template.probe([PROBE_QUESTION], add_generation_prompt=True), QUESTION)
    header = _find_header(template, generation_prompt)
    before_answer = between(template.probe([PROBE_QUESTION, PROBE_ANSWER]), QUESTION, ANSWER)
    answer_start = before_answer.removeprefix(generation_prompt) if before_answer.startswith(generation_prompt) else ""

    field_of_answer = _find_reasoning_field(template, PROBE_ANSWER)
    if field_of_answer:
        text = template.probe([PROBE_QUESTION, PROBE_ANSWER | {field_of_answer: _REASONING}])
        reasoning_start = between(text, QUESTION, _REASONING).removeprefix(header)
        reasoning_end = between(text, _REASONING, ANSWER)
    else:
        prefilled = _OPENING_TAG.fullmatch(generation_prompt.removeprefix(header))  # such as EXAONE's <thought>
        own_tags = [(f"<{prefilled[1]}>\n", f"\n</{prefilled[1]}>\n\n")] if prefilled else []
        known = [tags for tags in (*own_tags, *_KNOWN_TAGS) if any(tag.strip() in template.source for tag in tags)]
        reasoning_start, reasoning_end = known[0] if known else ("", "")
    return TurnFormat(
        header=header,
        prefill=generation_prompt.removeprefix(header),
        answer_start=answer_start,
        reasoning_start=reasoning_start,
        reasoning_end=reasoning_end,
        field_of_answer=field_of_answer,
        field_of_call=_find_reasoning_field(template.with_tools(PROBE_TOOLS), PROBE_CALL),
    )


def _find_header(template: ChatTemplate, generation_prompt: str) -> str:
    """The start of `generation_prompt` that an earlier assistant turn has too, without any think tags."""
    next_question = {"role": "user", "content": placeholder("next")}
    conversation = template.probe([PROBE_QUESTION, PROBE_ANSWER, next_question], add_generation_prompt=True)
    earlier_header = _FROM_A_THINK_TAG.sub("", between(conversation, QUESTION, ANSWER))
    generation_header = _FROM_A_THINK_TAG.sub("", generation_prompt)
    if ANSWER not in conversation or not generation_header.startswith(earlier_header.rstrip()):
        return generation_header
    return shared_markup(generation_header, earlier_header)


def _find_reasoning_field(template: ChatTemplate, message: Message) -> str | None:
    for name in REASONING_FIELDS:
        if _REASONING in template.probe([PROBE_QUESTION, message | {name: _REASONING}]):
            return name
    return None
