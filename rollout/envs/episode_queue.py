"""The TurnQueue of a run: it moves each episode between the Rollout and its environment, as soon as either is ready."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from rollout.envs.environment_worker import describe_failure
from rollout.envs.episode_stream import EpisodeStream, Job
from rollout.envs.options import EnvironmentOptions
from rollout.envs.worker_pool import WorkerPool
from rollout.groups import Completion, Ending
from rollout.interface import Request
from rollout.text.template_text import common_prefix_length
from rollout.turns import POLL_SECONDS, EpisodeEnd, Turn
from sharding import UserError

# Sampling waits for the replies, as long as that costs no more than this. The sampler's batches, and so its rounding,
# are then the same in every run. After the first reply that is slower, it goes on without waiting.
_PATIENCE_SECONDS = 0.3
_PATIENCE_SHARE = 0.05  # of the time since the first turn


class _Outcome(NamedTuple):
    episode: int
    future: Future[Any]
    arrived_at: float


class EpisodeQueue:
    """A `TurnQueue` over the episodes of some rows. It is made in two phases: all of them start, and then they play.

    Args:
        groups: Each row's episodes.
        options: The time limit, and whether to wait for every reply.
        pool: Where their workers are from.
        end_turn: Cuts a sampled turn at any stop string.
        on_end: Gets each episode that has ended.
        is_stopping: Whether the run has had a signal, after which nothing is waited for.

    Attributes:
        requests: For each row, the tokens that its episodes' openings share. `start` sets it.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[EpisodeStream]],
        options: EnvironmentOptions,
        pool: WorkerPool,
        end_turn: Callable[[Completion], None],
        on_end: Callable[[EpisodeStream], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        self.requests: list[Request] = []
        self._groups = groups
        self._episodes = list(chain.from_iterable(groups))
        self._options = options
        self._clock = pool.clock
        self._event_loop = pool.event_loop
        self._end_turn = end_turn
        self._on_end = on_end
        self._is_stopping = is_stopping
        self._scripts: dict[int, Generator[Turn | Job, Any, None]] = {}  # of the episodes that are under way
        self._deadlines: dict[int, float] = {}  # of the replies that are due, the earliest first
        self._outcomes: SimpleQueue[_Outcome] = SimpleQueue()  # the only state that other threads touch
        self._events: list[Turn | EpisodeEnd] = []
        self._is_playing = False
        self._waits_for_replies = True
        self._has_found_loop_blocked = False
        self._began_at = 0.0
        self._seconds_waited = 0.0

    def start(self) -> None:
        """Reset all environments at once. A group's prompt is known only when all of its openings are."""
        for number, episode in enumerate(self._episodes):
            self._scripts[number] = episode.start()
            self._advance(number, None)
        self._receive_while(lambda: bool(self._deadlines), math.inf)
        self._stop_waiting_episodes()

        self._is_playing = True
        self._began_at = time.monotonic()
        self.requests = [_request_for(group) for group in self._groups]
        request_of = [request for request, group in enumerate(self._groups) for _ in group]
        for number, (episode, request) in enumerate(zip(self._episodes, request_of, strict=True)):
            if episode.record.failed:
                self._end(number)
                continue
            self._scripts[number] = episode.play(number, request, len(self.requests[request].prompt_ids))
            self._advance(number, None)

    @property
    def is_done(self) -> bool:
        return not self._scripts and not self._events

    def take(self, wait: float = 0.0) -> list[Turn | EpisodeEnd]:
        if self._waits_for_replies and self._deadlines:
            self._wait_for_all_replies()
        self._receive_while(lambda: bool(self._deadlines) and not self._events, wait)
        if self._is_stopping():
            self._stop_waiting_episodes()
        events = sorted(self._events, key=lambda event: event.episode)
        self._events = []
        return events

    def submit(self, turn: Turn, completion: Completion) -> None:
        self._end_turn(completion)
        self._advance(turn.episode, completion)

    def _stop_waiting_episodes(self) -> None:
        for number in list(self._deadlines):
            self._fail(number, "error", "The run was stopped.")

    def _wait_for_all_replies(self) -> None:
        now = time.monotonic()
        patience = _PATIENCE_SECONDS + _PATIENCE_SHARE * (now - self._began_at) - self._seconds_waited
        self._receive_while(lambda: bool(self._deadlines), math.inf if self._options.lockstep_episodes else patience)
        self._seconds_waited += time.monotonic() - now
        self._waits_for_replies = not self._deadlines

    def _receive_while(self, is_waiting: Callable[[], bool], seconds: float) -> None:
        """Handle the replies that have arrived, and further ones while `is_waiting()`, for at most `seconds`."""
        until = time.monotonic() + seconds
        while True:
            now = time.monotonic()
            awake_time = self._clock.now()
            keeps_waiting = is_waiting() and now < until and not self._is_stopping()
            try:
                self._receive(self._outcomes.get(keeps_waiting, min(POLL_SECONDS, max(0.0, until - now))))
            except Empty:
                self._time_out_replies_due_before(awake_time)
                if not keeps_waiting:
                    return

    def _receive(self, outcome: _Outcome) -> None:
        number = outcome.episode
        if number not in self._deadlines:  # it has timed out
            return
        if outcome.arrived_at > self._deadlines.pop(number):  # however busy this thread was meanwhile
            self._time_out(number)
            return
        error = outcome.future.exception()
        if error is not None:
            self._fail(number, "error", describe_failure(error))
            return
        self._advance(number, outcome.future.result())

    def _time_out_replies_due_before(self, moment: float) -> None:
        while self._deadlines:
            number, deadline = next(iter(self._deadlines.items()))
            if deadline >= moment:
                return
            self._time_out(number)

    def _advance(self, number: int, answer: Any) -> None:
        """Send an episode the `answer` that it has waited for, and ask for what it needs next."""
        try:
            needed = self._scripts[number].send(answer)
        except StopIteration:
            self._end(number)
            return
        except UserError as error:  # an observation that the chat template cannot take
            self._fail(number, "error", str(error))
            return
        if isinstance(needed, Turn):
            self._events.append(needed)
            return
        self._deadlines[number] = self._clock.now() + self._options.environment_timeout
        future = self._episodes[number].worker.submit(needed)
        future.add_done_callback(lambda done: self._outcomes.put(_Outcome(number, done, self._clock.now())))

    def _time_out(self, number: int) -> None:
        error = f"There was no reply within --environment_timeout {self._options.environment_timeout:g}."
        self._has_found_loop_blocked = self._has_found_loop_blocked or self._event_loop.is_blocked()
        if self._has_found_loop_blocked:
            error += " An async method has blocked the event loop that all episodes share. Make it a plain `def`."
        self._fail(number, "timeout", error)

    def _fail(self, number: int, ending: Ending, error: str) -> None:
        self._deadlines.pop(number, None)
        self._episodes[number].fail(ending, error)
        self._end(number)

    def _end(self, number: int) -> None:
        self._scripts.pop(number, None)
        if self._is_playing:
            self._events.append(EpisodeEnd(number))
            self._on_end(self._episodes[number])


def _request_for(group: Sequence[EpisodeStream]) -> Request:
    task = group[0].task
    started = [episode for episode in group if not episode.record.failed]
    if not started:
        return Request(task.row.prompt_ids, task.seeds, max_tokens=1)
    openings = [episode.opening for episode in started]
    prompt_ids = openings[0][: common_prefix_length(openings[0], *openings)]
    if not prompt_ids:
        raise UserError(
            f"For {task.row.where}, the episodes' first observations give prompts that do not share their first "
            "token. Give a --system_prompt."
        )
    return Request(prompt_ids, task.seeds, max(episode.max_length for episode in started) - len(prompt_ids))
