"""One episode: its append-only stream of tokens, and the rules by which turns and replies alternate."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout.envs.environment_spec import EnvironmentSpec
from rollout.envs.environment_worker import EnvironmentWorker
from rollout.envs.options import EnvironmentOptions
from rollout.envs.replies import EnvironmentReply, appended_text, observation_messages
from rollout.groups import Completion, Ending, Episode, Group
from rollout.interface import sample_seed
from rollout.text.episode_format import EpisodeFormat, ParsedTurn
from rollout.text.messages import Messages
from rollout.turns import Turn
from sharding import UserError

Job = Callable[[], Any]  # a blocking call of the user's code


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits:
    """How long episodes may get.

    Attributes:
        options: The limits on turns, observations and time.
        max_prompt_length: The most tokens before the first turn, with any first observation.
        max_completion_length: The most tokens after those, the environment's included.
        context_length: The most tokens that the model takes.
    """

    options: EnvironmentOptions
    max_prompt_length: int
    max_completion_length: int
    context_length: int


@dataclass(frozen=True, kw_only=True)
class EpisodeTask:
    """What the episodes of one row share.

    Attributes:
        row: The row.
        seeds: One for each episode. None decodes greedily.
        spec: Its environment and tools.
        format: What makes and reads its tokens.
        reset_keywords: What `reset` may take.
    """

    row: Group
    seeds: list[int | None]
    spec: EnvironmentSpec
    format: EpisodeFormat
    reset_keywords: dict[str, Any]


class EpisodeStream:
    """One episode. `start` and `play` are generators, so that a queue can run many episodes in one thread.

    They yield what they need, and are sent the answer: a `Turn` gets its Completion, and a `Job` its result.

    Args:
        task: Its row.
        seed: Its own, which is one of the task's.
        worker: Its environment.
        limits: How long it may get.
        ends_with_end_token: Tells a turn that has ended at an end token from one that a stop string has ended.

    Attributes:
        record: What has happened so far.
        opening: The tokens before its first turn. They are empty until it has started.
    """

    def __init__(
        self,
        task: EpisodeTask,
        seed: int | None,
        worker: EnvironmentWorker,
        limits: EpisodeLimits,
        ends_with_end_token: Callable[[Completion], bool],
    ) -> None:
        self.task = task
        self.worker = worker
        self.record = Episode(prompt=task.row.chat.messages if task.row.chat else [])
        self.opening: list[int] = []
        self._seed = seed
        self._limits = limits
        self._options = limits.options
        self._ends_with_end_token = ends_with_end_token
        self._ids: list[int] = []  # after the opening, as are the two below
        self._mask: list[bool] = []
        self._logps: list[float] = []
        self._texts: list[str] = []
        self._tool_iterations = 0
        self._last_turn_finished = False

    @property
    def max_length(self) -> int:
        """The most tokens that it can reach, with its opening."""
        return min(len(self.opening) + self._limits.max_completion_length, self._limits.context_length)

    def start(self) -> Generator[Job, Any, None]:
        """Reset the environment, and make the opening."""
        spec = self.task.spec
        observations: Messages = []
        appended = ""
        if spec.factory is not None:
            first = yield partial(self.worker.reset, copy.deepcopy(self.task.reset_keywords))
            if spec.has_step:
                observations = observation_messages(first, "reset")
            else:
                appended = appended_text(first)
        opening = self.task.format.opening(
            observations,
            appended,
            max_observation=self._options.max_observation_length,
            room=self._limits.max_prompt_length,
        )
        if not any(message["content"].strip() for message in opening.messages):
            raise UserError(
                "The row has no prompt, and `reset` returned no text. Return the task from `reset`, or name the "
                "prompt's column with --prompt_column."
            )
        self.opening = opening.ids
        self.record.prompt = opening.messages
        self.record.cut_observations += opening.cut

    def play(self, number: int, request: int, prompt_length: int) -> Generator[Turn | Job, Any, None]:
        """Take turns to the end, as episode `number` of the `request` whose prompt has `prompt_length` tokens."""
        spec = self.task.spec
        if spec.has_step:
            self.record.rewards[spec.name] = 0.0
        ending = None
        while ending is None:
            history = self.opening[prompt_length:] + self._ids
            max_tokens = min(self._room, self._options.max_turn_length or self._room)
            completion = yield Turn(number, request, history, self._turn_seed(), max_tokens)
            ending = yield from self._answer(completion)
        self.record.ending = ending
        if spec.has_get_reward:
            reward = yield self.worker.get_reward
            if reward is not None:
                self.record.rewards[spec.name] = reward

    def fail(self, ending: Ending, error: str) -> None:
        """End it with a `timeout` or an `error`."""
        self.record.ending = ending
        self.record.error = error
        self.record.rewards = {}
        self.worker.abandon()

    def completion(self, prompt_ids: list[int]) -> Completion:
        """All of it that follows `prompt_ids`, the start that its group shares."""
        own_opening = self.opening[len(prompt_ids) :]
        self.record.opening_tokens = len(own_opening)
        ids = own_opening + self._ids
        mask = [False] * len(own_opening) + self._mask
        logps = [0.0] * len(own_opening) + self._logps
        if not ids:  # it has failed before its first turn, and a completion has at least one token
            ids = prompt_ids[-1:]
            logps = [0.0]
        if self.record.failed:
            mask = [False] * len(ids)
        finished = self._last_turn_finished and self.record.ending in ("done", "max_turns")
        return Completion(ids, mask, finished, "\n".join(self._texts), sampling_logps=logps, episode=self.record)

    @property
    def _room(self) -> int:
        return self.max_length - len(self.opening) - len(self._ids)

    def _turn_seed(self) -> int | None:
        """The first turn is the sample that a run without episodes would draw."""
        if self._seed is None or self.record.turns == 0:
            return self._seed
        return sample_seed(self._seed, 0, 0, self.record.turns)

    def _answer(self, completion: Completion) -> Generator[Job, Any, Ending | None]:
        """Add a sampled turn and the reply to it. Returns why the episode ends there, or None."""
        spec = self.task.spec
        turn = self._add_turn(completion)
        if not math.isfinite(sum(completion.sampling_logps)):  # the policy has diverged, which the trainer reports
            return "max_length"
        limit = self._limit_reached()
        calls = turn.message.get("tool_calls", [])

        reply: EnvironmentReply
        if spec.schemas and (calls or turn.malformed):
            if limit or self._tool_iterations == self._options.max_tool_calling_iterations:
                return limit or "max_turns"
            # A tool may change its arguments, and the transcript has to keep them.
            calls = copy.deepcopy(calls)
            reply = yield partial(self.worker.call_tools, calls, turn.malformed, spec.functions, spec.method_names)
            self._tool_iterations += 1
            self.record.tool_calls += len(reply.messages)
            self.record.tool_errors += reply.tool_errors
        elif spec.has_step:
            reply = yield partial(self.worker.step, turn.text)
            self.record.rewards[spec.name] += reply.reward
            if reply.done or limit:
                return "done" if reply.done else limit
        else:
            return "done" if completion.finished else "max_length"
        return None if self._add_observations(turn, completion.ids, reply.messages) else "max_length"

    def _limit_reached(self) -> Ending | None:
        if self._room <= 0:
            return "max_length"
        return "max_turns" if self.record.turns == self._options.max_turns else None

    def _add_turn(self, completion: Completion) -> ParsedTurn:
        has_end_token = self._ends_with_end_token(completion)
        turn = self.task.format.read_turn(completion.ids, has_end_token, self.opening + self._ids)
        self._ids += completion.ids
        self._mask += [True] * len(completion.ids)
        self._logps += completion.sampling_logps
        self._texts.append(turn.text)
        self._last_turn_finished = completion.finished
        self.record.messages.append(turn.message)
        self.record.turns += 1
        self.record.sampled_tokens += len(completion.ids)
        return turn

    def _add_observations(self, turn: ParsedTurn, sampled_ids: list[int], observations: Messages) -> bool:
        """Returns False if they leave no room for another turn, even when they are cut."""
        encoded = self.task.format.after_turn(
            self.record.prompt + self.record.messages[:-1],
            turn,
            sampled_ids,
            observations,
            max_observation=self._options.max_observation_length,
            room=self._room,
        )
        if encoded is None:
            return False
        self._ids += encoded.ids
        self._mask += [False] * len(encoded.ids)
        self._logps += [0.0] * len(encoded.ids)
        self._texts += [message["content"] for message in encoded.messages]
        self.record.messages += encoded.messages
        self.record.cut_observations += encoded.cut
        return True
