"""What an environment or a tool returns, checked and made into messages."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout.text.messages import Message, Messages, as_messages
from sharding import UserError

TOOL_ERROR_START = "{'error': "  # of the result that the model gets for a failed call, as in TRL


@dataclass(frozen=True)
class EnvironmentReply:
    """The answer to one assistant turn.

    Attributes:
        messages: The observations.
        reward: What `step` gave for the turn.
        done: Whether `step` has ended the episode.
        tool_errors: How many of `messages` report a failed tool call.
    """

    messages: Messages = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
    tool_errors: int = 0


def reply_of_step(result: Any) -> EnvironmentReply:
    """The EnvironmentReply for what `step` has returned."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise UserError(f"`step` returned {reprlib.repr(result)}. Return (observation, reward, done).")
    observation, reward, done = result
    if isinstance(done, str) or done not in (True, False):
        raise UserError(f"`step` returned {reprlib.repr(done)} as `done`. Return (observation, reward, True or False).")
    messages = [] if done else observation_messages(observation, "step")  # the model never sees the last one
    return EnvironmentReply(messages, checked_reward(reward, "step") or 0.0, bool(done))


def checked_reward(reward: Any, method: str) -> float | None:
    """The `reward` that `method` has returned, as a float or None."""
    if reward is None:
        return None
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise UserError(f"`{method}` returned the reward {reprlib.repr(reward)}. Return a finite number.")
    return float(reward)


def observation_messages(observation: Any, method: str) -> Messages:
    """The messages for an `observation` that `method` has returned. Text becomes a user turn."""
    if observation is None:
        return []
    if isinstance(observation, str):
        return [{"role": "user", "content": _valid_unicode(observation)}]
    if not isinstance(observation, list) or not all(isinstance(message, Mapping) for message in observation):
        raise UserError(
            f"`{method}` returned the observation {reprlib.repr(observation)}. Return text, or a list of messages."
        )
    try:
        # Checkpoints and logs hold them, and the environment may go on to change its own list.
        as_json = json.dumps(as_messages(observation), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"`{method}` returned messages that cannot be used: {error}") from None
    return json.loads(_valid_unicode(as_json))


def appended_text(observation: Any) -> str:
    """The text that the `reset` of one of TRL's environments adds to the prompt."""
    if observation is None:
        return ""
    if not isinstance(observation, str) and not _is_content_blocks(observation):
        raise UserError(f"`reset` returned {reprlib.repr(observation)}. Return text to add to the prompt, or None.")
    return _text_of(observation)


def tool_message(call: Mapping[str, Any], result: Any) -> Message:
    """The message that gives the model the `result` of `call`."""
    message = {"role": "tool", "name": call["function"]["name"], "content": _text_of(result)}
    if call.get("id"):
        message["tool_call_id"] = call["id"]
    return message


def _text_of(result: Any) -> str:
    if not _is_content_blocks(result):
        return _valid_unicode(str(result))
    if any(block["type"] == "image" for block in result):
        raise UserError("The environment or a tool returned an image, and only text is supported. Return text.")
    return _valid_unicode("".join(str(block["text"]) for block in result))


def _is_content_blocks(value: Any) -> bool:
    """Whether `value` is a list such as [{"type": "text", "text": "Hi"}]."""

    def is_block(item: Any) -> bool:
        return isinstance(item, dict) and item.get("type") in ("text", "image") and set(item) == {"type", item["type"]}

    return isinstance(value, list) and bool(value) and all(map(is_block, value))


def _valid_unicode(text: str) -> str:
    """A lone surrogate, as in a file name that is not UTF-8, cannot be tokenized. It is shown as its escape."""
    return text.encode(errors="backslashreplace").decode()
