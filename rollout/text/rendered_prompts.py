"""Recognizing a plain-text prompt that has been through the chat template already."""

from __future__ import annotations

import re

from rollout.text.chat_template import PROBE_QUESTION, QUESTION, ChatTemplate, placeholder
from rollout.text.template_text import any_of, with_any_spacing

_SYSTEM = placeholder("system")
_MAX_HEADER_CHARACTERS = 512
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_FIRST_TAG_OR_WORD = re.compile(rf"{_TAG}|\S+")
_FROM_LAST_TAG_OR_WORD = re.compile(rf"(?:.*({_TAG})|.*?(\S+)\s*\Z)", re.DOTALL)


class RenderedPromptDetector:
    """A callable that says whether a text starts as the template's prompts do, and has a user turn and a header.

    A text that only mentions the header, or quotes a whole conversation, does not start so.

    Args:
        template: The chat template.
        header: What it writes between the user's text and the assistant's turn.
    """

    def __init__(self, template: ChatTemplate, header: str) -> None:
        bos = template.tokenizer.bos_token or ""
        before_question = template.probe([PROBE_QUESTION], add_generation_prompt=True).partition(QUESTION)[0]
        before_question = before_question.removeprefix(bos)
        user_header = _FROM_LAST_TAG_OR_WORD.match(before_question)
        self._user_header = (user_header[1] or user_header[2]) if user_header else ""

        starts = [bos, self._user_header, _first_tag_or_word(before_question)]
        with_system = template.probe([{"role": "system", "content": _SYSTEM}, PROBE_QUESTION])
        before_system, has_system, _ = with_system.removeprefix(bos).partition(_SYSTEM)
        if has_system:
            starts.append(_first_tag_or_word(before_system))
        self._start = any_of(filter(None, starts))
        self._starts_with_bare_text = bool(has_system) and not before_system.strip()

        # A header of ordinary words needs the template's separator before it, or `Shop Assistant:` would match.
        is_words = header.strip()[:1].isalpha()
        self._header = any_of([header.rstrip()]) if is_words else with_any_spacing(header)
        self._header_at_end = re.compile(rf"(?:{self._header.pattern})(?:\s*</?think>)*\s*\Z")

    def __call__(self, text: str) -> bool:
        user_turn = text.find(self._user_header)
        if user_turn < 0:
            return False
        after_user_header = user_turn + len(self._user_header)
        if self._user_header and self._start.match(text.lstrip()):
            return bool(self._header.search(text, after_user_header))
        # A system prompt may have been put in front as bare text.
        may_start_so = self._starts_with_bare_text or not self._user_header or text[:user_turn].endswith("\n")
        return may_start_so and self.ends_with_header(text[after_user_header:])

    def ends_with_header(self, text: str) -> bool:
        """Whether `text` ends where the assistant's turn starts."""
        return bool(self._header_at_end.search(text[-_MAX_HEADER_CHARACTERS:]))


def _first_tag_or_word(text: str) -> str:
    match = _FIRST_TAG_OR_WORD.search(text)
    return match[0] if match else ""
