"""What a chat template can express of an episode. Each answer takes a few renderings, so it is found when needed."""

from __future__ import annotations

from functools import cached_property

from rollout.text.call_parser import CallParser, find_call_parser
from rollout.text.chat_template import PROBE_QUESTION, PROBE_TOOLS, QUESTION, TemplateRefusal
from rollout.text.conversation_checks import ConversationChecker
from rollout.text.messages import Message

_PROBE_RESULT: Message = {"role": "tool", "name": "f", "content": "1"}


class TemplateAbilities:
    """Probes the chat template of `checker`, with its variables and its tool format."""

    def __init__(self, checker: ConversationChecker) -> None:
        self._checker = checker

    @cached_property
    def tool_fault(self) -> str:
        """Why the template cannot express tools, a call and its result. It is empty if it can."""
        try:
            self._checker.prompt([PROBE_QUESTION], PROBE_TOOLS, set())
            self._checker.between_turns([PROBE_QUESTION], [_PROBE_RESULT], PROBE_TOOLS)
        except TemplateRefusal as refusal:
            has_tried_text = self._checker.renderer.template.writes_tools_as_text
            if has_tried_text or "--tool_format" in str(refusal):
                return str(refusal)
            return f"{refusal}. Try --tool_format text"
        return ""

    @cached_property
    def call_parser(self) -> CallParser | None:
        """What reads the tool calls in a sampled turn, or None if their format is not known."""
        return find_call_parser(self._checker.renderer)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        """Whether a turn may have several calls. Under the templates of Llama 3 and gpt-oss it may not."""
        try:
            self._checker.between_turns([PROBE_QUESTION], [_PROBE_RESULT, _PROBE_RESULT], PROBE_TOOLS)
        except TemplateRefusal:
            return False
        return True

    @cached_property
    def takes_two_questions(self) -> bool:
        """Whether the template shows both of two user messages in a row."""
        text = self._checker.renderer.template.probe([PROBE_QUESTION, PROBE_QUESTION], add_generation_prompt=True)
        return text.count(QUESTION) == 2

    @cached_property
    def answer_closing(self) -> str:
        """What lies between an answer's text and its stop token. For most templates it is empty."""
        return self._checker.renderer.answer_closing()
