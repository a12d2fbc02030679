"""The tokens of a multi-turn episode. Its stream only grows, and what the model has sampled is never tokenized again:

    opening | sampled turn | what the template adds after it | sampled turn | ...

The template is not shown the model's turns. It renders a stand-in for the last one, and only what follows that is used.
So it does not matter that it would rewrite or drop a part of them, as Qwen3's does with reasoning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rollout.groups import ChatContext
from rollout.text.chat_setup import ChatSetup
from rollout.text.chat_template import PROBE_QUESTION, TemplateRefusal
from rollout.text.completion_text import CompletionDecoder
from rollout.text.messages import SYSTEM_ROLES, Message, Messages, checked_messages, joined_turns
from rollout.text.observations import Encoded, ObservationTokenizer
from rollout.text.reasoning import split_reasoning
from sharding import UserError

_PROMPT_ENDING_TOKENS = 16
_EMPTY_QUESTION: Message = {"role": "user", "content": ""}
_ONE_CALL_ONLY = "Error: a turn can have only one tool call. None was run."
_UNKNOWN_CALLS = (
    "The tokenizer has no response_template that reads the tool calls which its chat template writes, and they are in "
    "no known format. Add one to its tokenizer_config.json, or give --tool_format text."
)


class ParsedTurn(NamedTuple):
    """An assistant turn that has been sampled.

    Attributes:
        message: With its `content`, and any `reasoning_content` and `tool_calls`. A call's arguments are a dict.
        text: What an environment's `step` gets: the turn as `Encoder.decode` gives it.
        malformed: For each call that could not be parsed, an error text for the model.
        finished: Whether its last id is an end token.
    """

    message: Message
    text: str
    malformed: list[str]
    finished: bool = True


class EpisodeFormat:
    """Turns the observations of one prompt's episodes into ids, and reads their turns. An `Encoder` makes it.

    Args:
        context: The prompt.
        chat: The chat template, with the prompt's variables.
        observations: What tokenizes them.
        decode: What gives a turn's text.
        rows_text: What escapes the special tokens in a row's own text, if the run does.
    """

    def __init__(
        self,
        context: ChatContext,
        chat: ChatSetup,
        observations: ObservationTokenizer,
        decode: CompletionDecoder,
        rows_text: Callable[[Any], Any],
    ) -> None:
        self._messages = context.messages
        self._tools = context.tools
        self._offered_tools = rows_text(context.tools) or None
        self._chat = chat
        self._abilities = chat.abilities
        self._observations = observations
        self._decode = decode
        self._rows_text = rows_text

    def check(self, user_turns: bool) -> None:
        """Raise UserError if the template cannot go on after a turn: with tool results, or with `user_turns`."""
        if self._tools:
            if self._abilities.tool_fault:
                raise UserError(f"The chat template cannot be used with tools: {self._abilities.tool_fault}.")
            if self._abilities.call_parser is None:
                raise UserError(_UNKNOWN_CALLS)
        if user_turns:
            try:
                self._chat.checker.between_turns([PROBE_QUESTION], [PROBE_QUESTION], self._offered_tools)
            except TemplateRefusal as error:
                raise UserError(f"The chat template cannot go on after the assistant's turn: {error}.") from error

    def opening(
        self, observations: Sequence[Message] = (), appended: str = "", *, max_observation: int | None, room: int
    ) -> Encoded:
        """An episode's whole prompt, with the generation prompt. Raises UserError if it cannot fit.

        Args:
            observations: The messages that follow the row's. They replace an empty user message at its end.
            appended: Text that is added to the content of the row's last message, as an observation.
            max_observation: The most tokens in one observation, or None.
            room: The most ids.
        """
        observed = checked_messages(list(observations), "user")
        own = list(self._messages)
        if observed and not appended and own and own[-1]["role"] == "user" and not own[-1]["content"].strip():
            own.pop()
        if not own and not observed:
            own = [_EMPTY_QUESTION]

        def conversation(own: Messages, observed: Messages, texts: list[str]) -> Messages:
            if appended:
                own = [*own[:-1], own[-1] | {"content": own[-1]["content"] + texts[-1]}]
            if not observed:
                return own
            return own[:-1] + self._joined(own[-1:] + _with_contents(observed, texts))

        def encode(texts: list[str]) -> list[int]:
            escape = self._observations.escape
            messages = conversation(self._rows_text(own), escape(_emptied(observed)), escape(texts))
            try:
                return self._observations.ids(self._chat.checker.prompt(messages, self._offered_tools, set()))
            except TemplateRefusal as error:
                raise UserError(f"The chat template cannot render an episode's first messages: {error}.") from error

        texts = [message["content"] for message in observed] + ([appended] if appended else [])
        fitted = self._observations.fit(texts, encode, max_observation, room)
        if fitted is None:
            raise UserError(
                f"An episode's prompt does not fit in {room} tokens, even with its first observation cut. "
                "Shorten the prompt, or raise the limits on the lengths."
            )
        ids, texts, cut = fitted
        return Encoded(ids, conversation(own, observed, texts), cut)

    def read_turn(self, ids: Sequence[int], finished: bool, context_ids: Sequence[int]) -> ParsedTurn:
        """What the model has written. It raises for no `ids`. Calls are looked for only if tools are offered.

        Args:
            ids: The turn, as it was sampled.
            finished: Whether the last of them is an end token. That is not so after a stop string.
            context_ids: The episode's ids before the turn, or at least the last 16.
        """
        ids = ids[:-1] if finished else ids
        text = self._decode(ids, context_ids)
        reply = split_reasoning({"content": text})
        message: Message = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning

        parser = self._abilities.call_parser if self._tools else None
        if parser is None:
            return ParsedTurn(message, text, [], finished)
        _, prefill = self._chat.format.split_prefill(self._decode.with_markup(context_ids[-_PROMPT_ENDING_TOKENS:]))
        written = self._decode.with_markup(ids).removesuffix(self._chat.ends.closing_text)
        parsed = parser(prefill + written, self._tools, finished)
        attempts = len(parsed.calls) + len(parsed.malformed)
        if attempts > 1 and not self._abilities.takes_parallel_calls:  # the template has no place for their results
            return ParsedTurn(message, text, [_ONE_CALL_ONLY], finished)
        if attempts:
            content = parsed.content.removeprefix(self._chat.format.answer_start.strip())
            message["content"] = split_reasoning({"content": self._decode.without_markup(content)}).content
        if parsed.calls:
            message["tool_calls"] = parsed.calls
        return ParsedTurn(message, text, parsed.malformed, finished)

    def after_turn(
        self,
        history: Messages,
        turn: ParsedTurn,
        sampled_ids: Sequence[int],
        observations: Sequence[Message],
        *,
        max_observation: int | None,
        room: int,
    ) -> Encoded | None:
        """What the template adds between a turn and the assistant's next, or None if that cannot fit.

        Raises UserError if the template cannot express messages with the roles that `observations` have.

        Args:
            history: All messages before the turn.
            turn: From `read_turn`.
            sampled_ids: The turn's ids. If they lack an end token, the result starts with it.
            observations: The messages that answer the turn. With none, the user's turn is empty.
            max_observation: The most tokens in one observation, or None.
            room: There are fewer ids than this, which leaves room for the next turn.
        """
        observed = checked_messages(list(observations), "user") or [_EMPTY_QUESTION]
        if observed[-1]["role"] == "assistant":
            raise UserError("An observation ends with a message of the assistant's. End it with a user's or a tool's.")
        escape = self._observations.escape
        escaped = escape(_emptied(observed))
        question = _last_question(history)

        def encode(texts: list[str]) -> list[int]:
            messages = self._joined(_with_contents(escaped, escape(texts)))
            try:
                stop, text = self._chat.checker.between_turns(question, messages, self._offered_tools)
            except TemplateRefusal as error:
                roles = ", ".join(message["role"] for message in messages)
                raise UserError(f"The chat template cannot render an observation ({roles}): {error}.") from error
            return self._missing_end(turn, sampled_ids, stop) + self._observations.ids(text, context=stop)

        fitted = self._observations.fit([message["content"] for message in observed], encode, max_observation, room - 1)
        if fitted is None:
            return None
        ids, texts, cut = fitted
        return Encoded(ids, self._joined(_with_contents(observed, texts)), cut)

    def _joined(self, messages: Messages) -> Messages:
        roles = SYSTEM_ROLES if self._abilities.takes_two_questions else (*SYSTEM_ROLES, "user")
        return joined_turns(messages, roles)

    def _missing_end(self, turn: ParsedTurn, sampled_ids: Sequence[int], stop: str) -> list[int]:
        """The ids that the turn lacks at its end, where the template has the token `stop`."""
        last = sampled_ids[-1] if sampled_ids else None
        stop_ids = self._observations.ids(stop, context="\n")
        if last in self._chat.stop_ids or (turn.finished and self._decode.is_special(last)):
            # Any end token closes the turn. But GLM's are the next turn's header, and so it has to be the right one.
            ends = self._chat.ends
            opens_next_turn = not ends.is_written or stop == ends.after_call != ends.after_answer
            return stop_ids if opens_next_turn and last != stop_ids[-1] else []
        closing = "" if "tool_calls" in turn.message else self._abilities.answer_closing
        if self._decode.with_markup(sampled_ids[-_PROMPT_ENDING_TOKENS:]).endswith(closing):
            return stop_ids
        return self._observations.ids(closing + stop, context="\n")


def _last_question(history: Messages) -> Messages:
    """The system message and the last user message. They may hold a switch, such as `/no_think`, for the next turn."""
    system = [message for message in history[:1] if message["role"] in SYSTEM_ROLES]
    return [*system, next((message for message in reversed(history) if message["role"] == "user"), PROBE_QUESTION)]


def _emptied(messages: Messages) -> Messages:
    """`messages` without their contents, which may be megabytes."""
    return [message | {"content": ""} for message in messages]


def _with_contents(messages: Messages, texts: list[str]) -> Messages:
    return [message | {"content": text} for message, text in zip(messages, texts, strict=False)]
