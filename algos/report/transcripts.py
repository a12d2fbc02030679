"""What the report shows of a logged episode. All of it is plain text, which the page escapes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from algos.report.log_reader import Line
from rollout import CUT_MARK, TOOL_ERROR_START

_ERROR_STARTS = (TOOL_ERROR_START, "Error: ")  # of what the model gets for a call that raised, or was malformed
_ENDINGS = {
    "done": "",
    "max_turns": "Stopped at the limit on turns",
    "max_length": "Stopped at the limit on tokens",
    "timeout": "The environment timed out",
    "error": "The environment failed",
}


@dataclass(frozen=True)
class ShownMessage:
    """One message of a transcript.

    Attributes:
        role: Who speaks, such as `assistant` or `tool`.
        note: The number of an assistant's turn, or the name of a tool.
        reasoning: What the assistant thought before it answered.
        content: Its text.
        calls: Its tool calls, each as `name(argument=value)`.
        is_error: Whether it answers a call that was malformed or raised.
        is_cut: Whether it is an observation that was cut to fit.
    """

    role: str
    note: str
    reasoning: str
    content: str
    calls: list[str]
    is_error: bool
    is_cut: bool


@dataclass(frozen=True)
class Transcript:
    """One episode.

    Attributes:
        counts: Its turns, tokens and tool calls, in words.
        messages: Those after the prompt that it shares with the episodes beside it.
        ending: Why it ended early, in words. It is empty for an episode that came to its own end.
        error: What went wrong, if it failed.
    """

    counts: str
    messages: list[ShownMessage]
    ending: str
    error: str


def shared_prompt(samples: Sequence[Line]) -> list[Line]:
    """The first messages that the episodes among `samples` have in common. Their first observations may differ."""
    prompts = [sample["episode"]["prompt"] for sample in samples if "episode" in sample]
    by_position = zip(*filter(None, prompts), strict=False)  # an episode that could not start may have none
    shared = takewhile(lambda messages: all(message == messages[0] for message in messages), by_position)
    return [messages[0] for messages in shared]


def shown_prompt(messages: Sequence[Line]) -> list[ShownMessage]:
    """The `messages` of a prompt, as the page shows them."""
    return [_shown(message, "") for message in messages]


def transcript_of(episode: Line, shared_messages: int) -> Transcript:
    """The logged `episode`, without the first `shared_messages` of its prompt."""
    messages = shown_prompt(episode["prompt"][shared_messages:])
    turn = 0
    for message in episode["messages"]:
        is_turn = message["role"] == "assistant"
        if is_turn:
            turn += 1
        messages.append(_shown(message, f"turn {turn}" if is_turn else "", may_be_error=episode["tool_errors"] > 0))

    counts = [_counted(episode["turns"], "turn"), _counted(episode["sampled_tokens"], "sampled token")]
    if episode["tool_calls"]:
        failed = f" ({episode['tool_errors']} failed)" if episode["tool_errors"] else ""
        counts.append(_counted(episode["tool_calls"], "tool call") + failed)
    return Transcript(", ".join(counts), messages, _ENDINGS[episode["ending"]], episode["error"])


def _shown(message: Line, note: str, may_be_error: bool = False) -> ShownMessage:
    content = str(message.get("content") or "")
    is_observation = message["role"] != "assistant"
    return ShownMessage(
        role=message["role"],
        note=note or message.get("name") or "",
        reasoning=message.get("reasoning_content") or "",
        content=content,
        calls=[_call_text(call.get("function", call)) for call in message.get("tool_calls") or []],
        is_error=may_be_error and is_observation and content.startswith(_ERROR_STARTS),
        is_cut=is_observation and content.endswith(CUT_MARK),
    )


def _call_text(function: Line) -> str:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, dict):  # a row's own history may have them as JSON text
        arguments = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())
    return f"{function.get('name')}({arguments})"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
