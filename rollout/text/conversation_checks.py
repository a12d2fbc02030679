"""Making sure that a chat template has dropped and doubled nothing that a row says.

There are two checks, and every row gets both:

- Its real texts are looked for in what was rendered. That finds a template that cuts into a text.
- Each text is replaced by a placeholder of its own, which has to be rendered exactly once. That finds a dropped or
  doubled text, also one as short as "7". The verdict holds for all rows of the same shape, so it is cached.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from rollout.text.chat_template import PROBE_ANSWER, PROBE_QUESTION, TemplateRefusal, placeholder
from rollout.text.conversation import AnswerSegment, ConversationRenderer, stand_in_exchange
from rollout.text.messages import Message, Messages
from rollout.text.reasoning import split_reasoning, with_reply
from rollout.text.tools import Tools, function_of, in_openai_form, parameters_of, with_parameters

_MAX_CACHED_SHAPES = 4096
_NUMBERED_PLACEHOLDER = re.compile(placeholder(r"\d+"))
_WORD = re.compile(r"/?\w+")
_TOOL_FIELDS = ("tools", "functions", "function_calls")  # of a message, for the templates of Phi-4-mini and Olmo
_REMEDY = "Give a template that can express that with --chat_template, or take it out of the row"
_REMEDY_FOR_TOOLS = "Give --tool_format text, or a template that can express that with --chat_template"
EARLIER_REASONING_NOTE = (
    "have reasoning in an earlier turn, which the chat template leaves out as it does in generation"
)


class ConversationChecker:
    """Renders prompts and answers with `renderer`, and raises TemplateRefusal for one that has lost or gained text."""

    def __init__(self, renderer: ConversationRenderer) -> None:
        self.renderer = renderer
        self._faults_by_shape: dict[Hashable, str] = {}

    def prompt(self, messages: Messages, tools: Tools | None, notes: set[str]) -> str:
        """The text of the prompt `messages` with `tools`. What the user should be told is added to `notes`."""
        renderer = self._renderer_for(tools)
        text = renderer.prompt(messages)
        self._check_shape(renderer, messages, [])
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                self._require_text(message["content"], text, f"the {message['role']} message")
                continue
            reply = renderer.reply_of(message)
            self._require_text(reply.content, text, "an assistant message")
            if index == len(messages) - 1:
                self._require_text(reply.reasoning, text, "the reasoning")
            elif not self._has_text(reply.reasoning, text):
                notes.add(EARLIER_REASONING_NOTE)
        return text

    def answer(self, prompt: Messages, prompt_text: str, answer: Messages, tools: Tools | None) -> list[AnswerSegment]:
        """The segments of `answer`, which follow `prompt_text`, the text of `prompt` with `tools`."""
        renderer = self._renderer_for(tools)
        self._check_shape(renderer, prompt, answer)  # first, as it names what is left out
        segments = renderer.answer(prompt, prompt_text, answer)
        for segment in segments:
            for message in segment.messages:
                if segment.is_trained:
                    reply = renderer.reply_of(message)
                    self._require_text(reply.reasoning, segment.text, "the reasoning")
                    self._require_text(reply.content, segment.text, "an assistant message")
                else:
                    self._require_text(message["content"], segment.text, f"the {message['role']} message")
        return segments

    def between_turns(self, question: Messages, observations: Messages, tools: Tools | None) -> tuple[str, str]:
        """The stop token of any answer to the messages `question`, and what follows it if `observations` do.

        Only the observations' shape is checked. Their text may be the model's doing, which must not stop a run.
        """
        renderer = self._renderer_for(tools)
        turn, answers = stand_in_exchange([message | {"content": "x"} for message in observations])
        self._check_shape(renderer, [PROBE_QUESTION], [turn, *answers, PROBE_ANSWER])
        return renderer.between_turns(question, observations)

    def whole(self, messages: Messages, tools: Tools | None, notes: set[str]) -> str:
        """The text of a finished conversation, just as the template writes it. What it leaves out goes to `notes`."""
        renderer = self._renderer_for(tools)
        text = renderer.template.render(messages)
        if not self._has_text(renderer.reply_of(messages[-1]).reasoning, text):
            notes.add("have reasoning that the chat template leaves out of a finished conversation")
        return text

    def _renderer_for(self, tools: Tools | None) -> ConversationRenderer:
        """One with the `tools` as they are written, or in OpenAI's form if the template reads only that."""
        if not tools:
            return self.renderer
        as_written = self.renderer.with_tools(tools)
        if not self._shape_fault(as_written, [PROBE_QUESTION], []) and as_written.template.probe([PROBE_QUESTION]):
            return as_written
        return self.renderer.with_tools([in_openai_form(tool) for tool in tools])

    def _check_shape(self, renderer: ConversationRenderer, prompt: Messages, answer: Messages) -> None:
        fault = self._shape_fault(renderer, prompt, answer)
        if fault:
            is_about_tools = "tool" in fault and not renderer.template.writes_tools_as_text
            raise TemplateRefusal(f"it {fault}. {_REMEDY_FOR_TOOLS if is_about_tools else _REMEDY}")

    def _shape_fault(self, renderer: ConversationRenderer, prompt: Messages, answer: Messages) -> str:
        tools = renderer.template.tools or []
        shape = (*map(_message_shape, prompt), None, *map(_message_shape, answer), *map(_tool_shape, tools))
        fault = self._faults_by_shape.get(shape)
        if fault is None:
            if len(self._faults_by_shape) >= _MAX_CACHED_SHAPES:
                self._faults_by_shape = {}
            fault = self._faults_by_shape[shape] = _find_fault(renderer, prompt, answer)
        return fault

    def _require_text(self, text: str, rendered: str, what: str) -> None:
        if not self._has_text(text, rendered):
            raise TemplateRefusal(f"it leaves out all or part of {what}, {text.strip()[:40]!r}. {_REMEDY}")

    def _has_text(self, text: str, rendered: str) -> bool:
        """Whether `text` is in `rendered`. A template may trim it, quote it as JSON, or take a `/switch` out of it."""
        if text.strip() in rendered or json.dumps(text.strip())[1:-1] in rendered:
            return True
        position = 0
        for word in _WORD.findall(text):
            found = rendered.find(word, position)
            if found >= 0:
                position = found + len(word)
            elif not (word.startswith("/") and word in self.renderer.template.source):
                return False
        return True


class _Placeholders:
    """Copies messages and tools with a new placeholder for each text, and remembers what each stands for."""

    def __init__(self) -> None:
        self.meanings: dict[str, str] = {}
        self.may_repeat: set[str] = set()  # names, by which a template may refer to a tool or a parameter again

    def new(self, meaning: str, may_repeat: bool = False) -> str:
        word = placeholder(len(self.meanings))
        self.meanings[word] = meaning
        if may_repeat:
            self.may_repeat.add(word)
        return word

    def message(self, message: Message, with_reasoning: bool) -> Message:
        role = message["role"]
        reply = split_reasoning(message)
        meaning = "the text beside a tool call" if "tool_calls" in message else f"the {role} message"
        has_text = bool((reply.content if "tool_calls" in message else message["content"]).strip())
        copy = with_reply(message, self.new(meaning) if has_text else "")
        if with_reasoning and role == "assistant" and reply.reasoning:
            copy["reasoning_content"] = self.new("the reasoning")
        for field in _TOOL_FIELDS:
            if isinstance(message.get(field), str) and message[field]:
                copy[field] = self.new(f"the field `{field}`")
        if "tool_calls" in message:
            several = len(message["tool_calls"]) > 1
            meaning = "one of several tool calls in a turn" if several else "the tool call"
            copy["tool_calls"] = [self._call(call, meaning) for call in message["tool_calls"]]
        return copy

    def tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        name = self.new("the tools", may_repeat=True)
        parameters = {
            self.new("the tools' parameters", may_repeat=True): schema for schema in parameters_of(tool).values()
        }
        function = (with_parameters(tool, parameters) if parameters else function_of(tool)) | {"name": name}
        if function.get("description"):
            function["description"] = self.new("the tools' descriptions")
        return function if function_of(tool) is tool else tool | {"function": function}

    def _call(self, call: dict[str, Any], meaning: str) -> dict[str, Any]:
        name = self.new(meaning, may_repeat=True)
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict):
            arguments = {key: self.new(f"the arguments of {meaning}") for key in arguments}
        else:
            arguments = self.new(f"the arguments of {meaning}")
        return call | {"function": {"name": name, "arguments": arguments}}

    def faults(self, text: str) -> Iterator[str]:
        """What is missing from `text`, and what is in it twice. A part of something that is missing is not listed."""
        left_out: list[str] = []
        doubled = []
        counts = Counter(_NUMBERED_PLACEHOLDER.findall(text))
        for word, meaning in self.meanings.items():
            occurrences = counts[word]
            if occurrences == 0 and not any(whole in meaning for whole in left_out):
                left_out.append(meaning)
            elif occurrences > 1 and word not in self.may_repeat and meaning not in doubled:
                doubled.append(meaning)
        if left_out:
            yield f"leaves out {' and '.join(left_out)}"
        if doubled:
            yield f"repeats {' and '.join(doubled)}"


def _find_fault(renderer: ConversationRenderer, prompt: Messages, answer: Messages) -> str:
    """What the template does wrong with a conversation of this shape, as the rest of a sentence, or an empty string."""
    words = _Placeholders()
    tools = [words.tool(tool) for tool in renderer.template.tools or []]
    renderer = renderer.with_tools(tools or None)
    marked_prompt = [words.message(message, with_reasoning=False) for message in prompt]
    continues_a_turn = prompt[-1]["role"] == "assistant"
    marked_answer = [words.message(message, with_reasoning=not continues_a_turn) for message in answer]
    try:
        text = renderer.prompt(marked_prompt)
        if answer:
            text += "".join(segment.text for segment in renderer.answer(marked_prompt, text, marked_answer))
    except TemplateRefusal:
        # The row's own rendering will give the template's message, which says little if the cause is a call.
        has_calls = any("tool_calls" in message for message in [*prompt, *answer])
        return "leaves out the tool call" if has_calls and not renderer.template.has_tool_calls else ""
    faults = list(words.faults(text))
    if faults and tools and not renderer.template.has_tool_calls:
        faults.append("has no place for a tool call")
    return ", and ".join(faults)


def _message_shape(message: Message) -> Hashable:
    has_text = bool(message["content"].strip())
    if len(message) == 2 and "think>" not in message["content"]:
        return message["role"], has_text
    reply = split_reasoning(message)
    arguments = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    filled = [field for field, value in message.items() if value]
    calls = tuple(len(values) if isinstance(values, dict) else None for values in arguments)
    return message["role"], has_text, bool(reply.content.strip()), bool(reply.reasoning), calls, *filled


def _tool_shape(tool: Any) -> Hashable:
    if not isinstance(tool, dict):
        return "function"
    function = function_of(tool)
    has_bare_parameters = parameters_of(tool) is function.get("parameters")
    return function is tool, has_bare_parameters, bool(function.get("description")), len(parameters_of(tool)), *function
