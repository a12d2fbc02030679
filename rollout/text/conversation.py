"""The text of a conversation as the model would have produced it, turn by turn.

Rendering a whole conversation does not give that text. Templates cut reasoning out of stored turns, move the system
prompt to the last one, and close the last turn in their own way or not at all. So the text is built by appending:

    generation prompt | assistant turn, up to its stop token | tool results, generation prompt | assistant turn | ...
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

from rollout.text.chat_template import PROBE_ANSWER, PROBE_QUESTION, ChatTemplate, TemplateRefusal, placeholder
from rollout.text.messages import SYSTEM_ROLES, TOOL_ROLES, Message, Messages
from rollout.text.reasoning import THINK_END, THINK_START, Reply, reasoning_in_fields, split_reasoning, with_reply
from rollout.text.template_text import after
from rollout.text.tools import Tools
from rollout.text.turn_ends import TurnEnds
from rollout.text.turn_format import TurnFormat

_ANCHOR = placeholder("anchor")
_EMPTY_THINK_BLOCK = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_OTHER_TEMPLATE = "Give another with --chat_template"
_THINKING_IS_OFF = (
    "its generation prompt closes the reasoning, so the model could not write this row's. "
    'Turn thinking on with --chat_template_kwargs, such as {"enable_thinking": true}, or remove the reasoning'
)


class AnswerSegment(NamedTuple):
    """A part of an answer's text.

    Attributes:
        text: With the template's markup.
        is_trained: Whether the assistant wrote it.
        messages: Those that it renders.
    """

    text: str
    is_trained: bool
    messages: Messages


@dataclass(frozen=True)
class ConversationRenderer:
    """Renders prompts and answers. `ConversationChecker` makes sure that nothing has been left out.

    Attributes:
        template: With the row's variables and tools.
        format: How it opens a turn.
        ends: How it ends one.
        stop_pattern: It matches the text of any stop token.
    """

    template: ChatTemplate
    format: TurnFormat
    ends: TurnEnds
    stop_pattern: re.Pattern[str]

    def with_tools(self, tools: Tools | None) -> ConversationRenderer:
        """A copy that offers these `tools`."""
        return replace(self, template=self.template.with_tools(tools))

    def prompt(self, messages: Messages) -> str:
        """The text that generation is given. If the last of `messages` is the assistant's, its turn is left open."""
        messages = [self._with_readable_reasoning(message) for message in messages]
        last = messages[-1]
        if last["role"] != "assistant":
            return self.template.render(messages, add_generation_prompt=True)
        if THINK_START in self.format.reasoning_start and last["content"].lstrip().startswith(THINK_START):
            # The template would put its own think block before this one, or cut this one out.
            generation_prompt = self.template.render(messages[:-1], add_generation_prompt=True)
            _, prefill = self.format.split_prefill(generation_prompt)
            return generation_prompt + self._after_prefill(last["content"], prefill)
        return self.template.render(messages, continue_final_message=True)

    def answer(self, prompt: Messages, prompt_text: str, answer: Messages) -> list[AnswerSegment]:
        """What follows `prompt_text`, the text of the messages `prompt`, if the conversation goes on with `answer`."""
        continues_a_turn = prompt[-1]["role"] == "assistant"
        if answer[0]["role"] != "assistant" and not continues_a_turn:
            raise TemplateRefusal("an answer has to start with the assistant's turn")
        if answer[0]["role"] != "assistant":  # then it only closes the turn that the prompt has begun
            answer = [{"role": "assistant", "content": ""}, *answer]

        segments: list[AnswerSegment] = []
        history = prompt[:-1] if continues_a_turn else list(prompt)
        for index, message in enumerate(answer):
            if message["role"] != "assistant":
                continue
            if segments:
                turn = self._turn(history, message, segments[-1].text)
            elif continues_a_turn:
                turn = self._rest_of_turn(history, prompt[-1], prompt_text, message)
            else:
                turn = self._turn(history, message, prompt_text, is_whole_prompt=True)
            body, stop = self._split_at_stop(turn, message)
            if index == len(answer) - 1:
                return [*segments, AnswerSegment(body + stop, True, [message])]

            observations = list(takewhile(lambda later: later["role"] != "assistant", answer[index + 1 :]))
            stop, observed = self._after_turn(history, message, observations)
            segments += [AnswerSegment(body + stop, True, [message]), AnswerSegment(observed, False, observations)]
            history += [message, *observations]
        return segments

    def between_turns(self, question: Messages, observations: Messages) -> tuple[str, str]:
        """The stop token of any answer to the messages `question`, and what follows it if `observations` do."""
        question = [message | {"content": _without_anchor(message["content"])} for message in question]
        turn, observations = stand_in_exchange(observations)
        return self._after_turn(question, turn, observations)

    def answer_closing(self) -> str:
        """What lies between an answer's text and its stop token, such as Cohere's `<|END_RESPONSE|>`."""
        answer = {"role": "assistant", "content": _ANCHOR}
        body, _ = self._split_at_stop(self._turn([PROBE_QUESTION], answer), answer)
        return after(body, _ANCHOR)

    def reply_of(self, message: Message) -> Reply:
        """The reasoning and the content of an assistant `message`, as far as this template tells them apart."""
        if not self.format.reasoning_start:
            return Reply(reasoning_in_fields(message), message["content"])
        own_start = self.format.reasoning_start.strip()
        own_end = self.format.reasoning_end.strip()
        if own_start and own_end and THINK_END not in own_end and own_end in message["content"]:
            return split_reasoning(message, own_start, own_end)
        return split_reasoning(message)

    def _with_readable_reasoning(self, message: Message) -> Message:
        """`message`, with any reasoning beside its content also in the field that the template reads."""
        field = self.format.reasoning_field(message)
        if message["role"] != "assistant" or not field or field in message:
            return message
        reasoning = reasoning_in_fields(message)
        return message | {field: reasoning} if reasoning else message

    def _turn(self, history: Messages, message: Message, preceding: str = "", is_whole_prompt: bool = False) -> str:
        """What the model would write for `message` after the text `preceding`, and whatever the template adds to it.

        After R1's `<|Assistant|><think>`, the message `<think>Sum.</think>7` gives `Sum.</think>7<|end|>`, although the
        template itself would write only `7<|end|>`.
        """
        reply = self.reply_of(message)
        if reply.is_cut_off and reply.reasoning:
            with_content = with_reply(message, _ANCHOR, "reasoning", reply.reasoning)
            before_content, _, closing = self._turn(history, with_content, preceding).partition(_ANCHOR)
            return before_content.removesuffix(self.format.reasoning_end) + closing

        field = self.format.reasoning_field(message) if reply.reasoning else None
        content = reply.content
        if reply.reasoning and not field and not self.format.reasoning_start:  # for such a template, tags are text
            content = f"{THINK_START}\n{reply.reasoning}\n{THINK_END}\n\n{content}"
            reply = Reply("", content)
        message = with_reply(message, content, field, reply.reasoning)

        up_to_header, prefill = self.format.split_prefill(preceding)
        conversation = self.template.render([*history, message]) if is_whole_prompt else ""
        if is_whole_prompt and conversation.startswith(up_to_header):
            text = conversation[len(up_to_header) :]
        else:
            text = self._after_header(history, message)

        if field:
            return self._after_prefill(text, prefill)
        if reply.reasoning:
            rest = _EMPTY_THINK_BLOCK.sub("", text.removeprefix(prefill))
            written = self.format.reasoning_start + reply.reasoning + self.format.reasoning_end + rest
            return self._after_prefill(written, prefill)
        return self._without_reasoning(text, prefill)

    def _after_header(self, history: Messages, message: Message) -> str:
        """What follows the assistant's header in a conversation that `message` ends.

        A template may rewrite the history when a turn is added, so only what follows the history's last text is used.
        """
        *earlier, last = _recent(history)
        anchored = [*earlier, last | {"content": _ANCHOR}]
        generation_prompt = self.template.render(anchored, add_generation_prompt=True)
        if _ANCHOR not in generation_prompt:
            raise TemplateRefusal(f"it leaves out the {last['role']} message. {_OTHER_TEMPLATE}")
        header, _ = self.format.split_prefill(after(generation_prompt, _ANCHOR))
        text = after(self.template.render([*anchored, message]), _ANCHOR)
        if text.startswith(header):
            return text[len(header) :]
        if last["role"] == "assistant":
            raise TemplateRefusal("it cannot express two assistant turns in a row. Join them into one message")
        raise TemplateRefusal(
            f"it opens the assistant's turn with {header!r} for generation, and otherwise for a given answer. "
            f"{_OTHER_TEMPLATE}"
        )

    def _after_prefill(self, text: str, prefill: str) -> str:
        """`text`, which starts with reasoning, without the part that the generation prompt's `prefill` has written."""
        thinking = self.format.thinking_after(prefill)
        if thinking == "closed":
            raise TemplateRefusal(_THINKING_IS_OFF)
        if thinking == "optional" or text.startswith(prefill):
            return text.removeprefix(prefill)
        text = text.lstrip().removeprefix(self.format.reasoning_start.strip())
        return text.lstrip("\n") if prefill.endswith("\n") else text

    def _without_reasoning(self, text: str, prefill: str) -> str:
        """The turn `text`, which has no reasoning, as it follows the generation prompt's `prefill`."""
        thinking = self.format.thinking_after(prefill)
        if thinking == "opened":  # an answer that did not close the reasoning first would be trained on as reasoning
            text = self._after_prefill(text, prefill)
            closes_it = text.lstrip().startswith(self.format.reasoning_end.strip())
            return text if closes_it else self.format.reasoning_end + text
        if thinking == "closed" and not text.startswith(prefill):
            return _EMPTY_THINK_BLOCK.sub("", text)
        return text.removeprefix(prefill)

    def _rest_of_turn(self, history: Messages, begun: Message, prompt_text: str, message: Message) -> str:
        """The text with which `message` finishes the assistant turn `begun`, which the prompt has left open."""
        if reasoning_in_fields(message):
            raise TemplateRefusal("the answer has reasoning, but the prompt has begun the assistant's turn already")
        trailing_space = begun["content"][len(begun["content"].rstrip()) :]
        trimmed_space = "" if prompt_text.endswith(trailing_space) else trailing_space
        closing = after(self._turn(history, with_reply(message, _ANCHOR)), _ANCHOR)
        return trimmed_space + message["content"] + closing

    def _split_at_stop(self, turn: str, message: Message) -> tuple[str, str]:
        """The `turn` up to the template's stop token, and that token. Sampling never reaches what follows it."""
        own_text = message["content"] + reasoning_in_fields(message) + str(message.get("tool_calls", ""))
        own_stops = len(self.stop_pattern.findall(own_text))
        stop = next(islice(self.stop_pattern.finditer(turn), own_stops, None), None)
        if stop:
            body = turn[: stop.start()]
            ends_with_its_own = own_stops > 0 and body.rstrip().endswith(stop[0])
            return body.rstrip().removesuffix(stop[0]) if ends_with_its_own else body, stop[0]
        missing_stop = self.ends.after_call if "tool_calls" in message else self.ends.after_answer
        if missing_stop and "tool_calls" in message and self.ends.unwritten_call_closing is not None:
            return turn + self.ends.unwritten_call_closing, missing_stop
        if missing_stop is None or (self.ends.is_written and turn.strip()):
            raise TemplateRefusal(
                f"it ends the assistant's turn with {turn[-30:]!r}, which has no token at which sampling stops. "
                f"{_OTHER_TEMPLATE}"
            )
        if missing_stop == self.template.tokenizer.eos_token:  # and not the next header, which belongs after all that
            turn = turn.removesuffix(self.ends.surplus).rstrip("\n")
        return turn, missing_stop

    def _after_turn(self, history: Messages, message: Message, observations: Messages) -> tuple[str, str]:
        """The stop token of `message`, and the text from there through `observations` to the next assistant turn.

        For Qwen that is `<|im_end|>`, and `<|im_start|>user <tool_response>...<|im_end|> <|im_start|>assistant`.
        """
        stand_in = _ending_with_anchor(message)
        turn = self._turn(history, stand_in)
        body, stop = self._split_at_stop(turn, stand_in)
        written_body = turn if body.startswith(turn) else body  # without anything that the template did not write
        closing = after(written_body, _ANCHOR)

        # Some templates write the tools or the system text at the last user message, and the prompt has them already.
        messages = [*_recent(history), stand_in, *observations]
        has_question = any(observation["role"] == "user" for observation in observations)
        has_user_turn = has_question or self.template.writes_tools_as_text
        template = self.template.with_tools(None) if has_user_turn else self.template
        going_on = template.render(messages, add_generation_prompt=True)
        if messages[0]["role"] in SYSTEM_ROLES and messages[0]["content"].strip() not in going_on.partition(_ANCHOR)[0]:
            going_on = template.render(messages[1:], add_generation_prompt=True)

        rest = after(going_on, _ANCHOR)
        if _ANCHOR not in going_on or not rest.startswith(closing):
            left_out = "tool call" if "tool_calls" in message else "assistant message"
            raise TemplateRefusal(f"it leaves out or rewrites an earlier {left_out}. {_OTHER_TEMPLATE}")
        rest = rest[len(closing) :]
        next_stop = self.stop_pattern.match(rest)
        if next_stop:
            return next_stop[0], rest[next_stop.end() :]
        return stop, rest.removeprefix(self.ends.in_history)


def stand_in_exchange(observations: Messages) -> tuple[Message, Messages]:
    """An assistant turn with a call for each tool result among `observations`, and those with their calls' ids."""
    calls: list[dict[str, Any]] = []
    answers = []
    for message in observations:
        if message["role"] in TOOL_ROLES:
            name = _without_anchor(str(message.get("name") or "unknown"))
            call_id = _without_anchor(str(message.get("tool_call_id") or f"call{len(calls):05}"))
            calls.append({"type": "function", "id": call_id, "function": {"name": name, "arguments": {"x": ""}}})
            message = message | {"name": name, "tool_call_id": call_id}
        answers.append(message)
    turn = {"role": "assistant", "content": "", "tool_calls": calls} if calls else PROBE_ANSWER
    return turn, answers


def _without_anchor(text: str) -> str:
    return text.replace(_ANCHOR, "_")  # if it were just removed, the text around it could spell it again


def _recent(history: Messages) -> Messages:
    """What decides how the next turn is written: the system and the last user message, and a last tool exchange."""
    roles = [message["role"] for message in reversed(history)]
    if "user" not in roles:
        return history
    last_question = len(history) - 1 - roles.index("user")
    last_answer = len(history) - 1 - roles.index("assistant") if "assistant" in roles else 0
    system = [message for message in history[:1] if message["role"] in SYSTEM_ROLES]
    return [*system, history[last_question], *history[max(last_question + 1, last_answer) :]]


def _ending_with_anchor(message: Message) -> Message:
    """A turn like `message` whose last text is the anchor. Calls keep their names and ids, which results refer to."""
    if "tool_calls" not in message:
        return with_reply(message, _ANCHOR)
    *calls, last = message["tool_calls"]
    last = last | {"function": last["function"] | {"arguments": {"x": _ANCHOR}}}
    return with_reply(message, "") | {"tool_calls": [*calls, last]}
