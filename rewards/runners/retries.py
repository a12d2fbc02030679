"""Retrying a failed reward call: on fewer completions if some of them break it, and after a pause if it is down.

The two causes are told apart by a health check, which calls the function on other input. If that works, the completion
is at fault, and only it loses its score. If that fails too, more calls would not help, and might prolong a rate limit.
"""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

from rewards.inputs import RewardInput
from rewards.runners.in_process import CallOutcome
from rewards.runners.results import Failure, RewardResults
from rewards.runners.reward_threads import POLL_SECONDS, raise_if_stopping

log = logging.getLogger("policy_zoo")

RETRY_SECONDS = 900  # for a batch's retries on top of one outage, so that the other ranks do not time out meanwhile
MAX_PAUSE_SECONDS = 15
UNEXPLAINED_WAIT_SECONDS = 15  # for a function that has worked, and now fails with an error that may be a bug
_OUTAGE_RETRIES = 2  # before any health check, which a function with a cache can pass while its judge is down
_SAMPLED_CHECKS = 6  # completions that a function which has never worked gets to show that it can

RewardCall = Callable[[Sequence[RewardInput]], CallOutcome]


@dataclass
class RetryingCaller:
    """Scores batches with one copy of a reward function, and retries what fails.

    Attributes:
        name: The function's name, for warnings.
        outage_seconds: How long to wait for a function that is down.
        stopping: Once this is set, a retry or a pause raises `RunError`.
        known_good: The input of the health check: a row from the function's last call that worked.
    """

    name: str
    outage_seconds: float
    stopping: threading.Event
    known_good: RewardInput | None = None

    def attempt(self, call: RewardCall, rows: Sequence[RewardInput], *, stops: bool = True) -> CallOutcome:
        """Make one `call` on `rows`. Unless `stops` is False, it is not made once the run is stopping."""
        if stops:
            raise_if_stopping(self.stopping)
        outcome = call(rows)
        if not outcome.failure:
            self.known_good = rows[0]
        return outcome

    def retry(
        self, call: RewardCall, rows: Sequence[RewardInput], failed: CallOutcome, *, each_row: bool = True
    ) -> list[RewardResults]:
        """The results for each of `rows`, which a `failed` call has left without scores. They share one wait.

        It makes a `call` on each row, unless `each_row` is False, and then on each completion of a row that fails.
        """
        retries = _BatchRetries(self, partial(self.attempt, call), rows, failed)
        by_row = []
        for row in rows:
            results = RewardResults()
            for outcome in retries.retry_row(row) if each_row else retries.retry_completions(row):
                results.add(outcome, row.where)
            by_row.append(results)
        by_row[0].batch_failure = failed.failure
        by_row[0].outage = retries.outage
        return by_row


class _BatchRetries:
    """The retries of one failed batch. Once they are given up, the rest of the batch fails with no further call."""

    def __init__(
        self, caller: RetryingCaller, call: RewardCall, batch: Sequence[RewardInput], batch_outcome: CallOutcome
    ) -> None:
        self.outage: Failure | None = None
        self._caller = caller
        self._call = call
        self._last_failure = batch_outcome
        self._deadline = time.monotonic() + caller.outage_seconds + RETRY_SECONDS
        self._gave_up = False
        self._has_warned = False

        completions = [_with_completions(row, [index]) for row in batch for index in range(len(row.texts))]
        sampled = random.Random(0).sample(completions, min(len(completions), _SAMPLED_CHECKS))
        self._health_checks = [*sampled, batch[-1]]  # a row too, as a function may need several completions
        self._next_health_checks = cycle(self._health_checks)

    def retry_row(self, row: RewardInput) -> list[CallOutcome]:
        """One outcome for all of `row` if that call works, or else one for each completion."""
        outcome = self._retry(row)
        return self.retry_completions(row) if outcome.failure else [outcome]

    def retry_completions(self, row: RewardInput) -> list[CallOutcome]:
        """An outcome for each completion of `row`, from calls that tell apart those that fail."""
        row_timed_out = self._last_failure.timed_out
        outcomes = [self._retry_with_backoff(_with_completions(row, [index])) for index in range(len(row.texts))]
        survivors = [index for index, outcome in enumerate(outcomes) if not outcome.failure]
        would_time_out_again = row_timed_out and len(survivors) == len(outcomes)
        if len(survivors) < 2 or would_time_out_again:
            return outcomes

        # A function may compare a row's completions with each other, so those that work are scored together again.
        together = self._retry(_with_completions(row, survivors))
        if not together.failure:
            for position, index in enumerate(survivors):
                extras = {column: [values[position]] for column, values in together.extras.items()}
                outcomes[index] = replace(together, scores=[together.scores[position]], extras=extras)
        return outcomes

    def _retry(self, row: RewardInput) -> CallOutcome:
        if self._gave_up or time.monotonic() > self._deadline:
            self._gave_up = True
            return replace(self._last_failure, scores=[None] * len(row.texts))
        outcome = self._call([row])
        if outcome.failure:
            self._last_failure = outcome
        return outcome

    def _retry_with_backoff(self, completion: RewardInput) -> CallOutcome:
        """Retry one completion until it has a score, or is found to be at fault, or the function is given up."""
        started = time.monotonic()
        pauses = _growing_pauses(self._caller.outage_seconds)
        retries = 0
        while True:
            outcome = self._retry(completion)
            if not outcome.failure or self._gave_up:
                return outcome

            patience = self._patience(outcome)
            seconds_left = started + patience - time.monotonic()
            pauses_first = outcome.is_outage and retries < _OUTAGE_RETRIES and seconds_left > 0
            if not pauses_first and self._is_healthy(outcome):
                return outcome
            if seconds_left <= 0:
                self._gave_up = True
                if outcome.is_outage or self._caller.known_good:
                    self.outage = Failure(completion.where, outcome.failure)
                return outcome

            if not pauses_first and not self._has_warned:
                self._has_warned = True
                name = self._caller.name
                log.warning("The reward %s is failing. Retrying for up to %g s:\n%s", name, patience, outcome.failure)
            self._pause(min(next(pauses), seconds_left))
            retries += 1

    def _patience(self, outcome: CallOutcome) -> float:
        """The seconds to wait for a function that fails in this way for any input. No wait fixes a bug."""
        seconds = self._caller.outage_seconds
        if outcome.is_outage:
            return seconds
        if self._caller.known_good is None:
            return 0
        return seconds if outcome.timed_out else min(seconds, UNEXPLAINED_WAIT_SECONDS)

    def _is_healthy(self, outcome: CallOutcome) -> bool:
        """Whether the function works for other input than that which gave the failed `outcome`."""
        if self._caller.known_good:
            return not self._retry(self._caller.known_good).failure
        calls_are_costly = outcome.is_outage or outcome.timed_out
        count = 2 if calls_are_costly else len(self._health_checks)
        return any(not self._retry(row).failure for row in islice(self._next_health_checks, count))

    def _pause(self, seconds: float) -> None:
        # Not `stopping.wait`: a signal handler sets that event, and would deadlock if it found its lock held.
        end = time.monotonic() + seconds
        while (seconds_left := end - time.monotonic()) > 0:
            raise_if_stopping(self._caller.stopping)
            time.sleep(min(seconds_left, POLL_SECONDS))


def _growing_pauses(total_seconds: float) -> Iterator[float]:
    """1, 2, 4, ... seconds. They start lower if the total is short, so that it still has room for several."""
    seconds = min(1, total_seconds / 64)
    while True:
        yield seconds
        seconds = min(2 * seconds, MAX_PAUSE_SECONDS)


def _with_completions(row: RewardInput, indices: Sequence[int]) -> RewardInput:
    return replace(
        row,
        texts=[row.texts[index] for index in indices],
        ids=[row.ids[index] for index in indices],
        episodes=[row.episodes[index] for index in indices] if row.episodes else None,
    )
