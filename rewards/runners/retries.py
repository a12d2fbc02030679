"""Retrying a failed reward call on fewer completions, so that one bad completion does not cost the others a score."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rewards.inputs import RewardInput
from rewards.runners.in_process import CallOutcome

MAX_TIMEOUTS = 3  # of single completions in a row, after which the rest of the batch counts as failed
RETRY_SECONDS = 900  # for all the retries of a batch, so that the other ranks do not time out while they wait

RewardCall = Callable[[Sequence[RewardInput]], CallOutcome]


@dataclass
class RewardResults:
    """One reward's results for a sequence of completions, collected from one or more calls.

    Attributes:
        scores: The score of each completion, or None where it has none.
        extras: For each completion, the values that `log_extra` was given, by column.
        failures: For each completion that failed, its row's location and the reason.
        metrics: Each logged metric as (name, value, the number of completions that the value stands for).
        batch_failure: Why the call on the full batch failed, if it did and was then retried.
    """

    scores: list[float | None] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)
    metrics: list[tuple[str, float, int]] = field(default_factory=list)
    batch_failure: str | None = None

    def add(self, outcome: CallOutcome, where: str) -> None:
        """Append the `outcome` of one call. If it failed, `where` is the location to report."""
        count = len(outcome.scores)
        self.scores += outcome.scores
        for index in range(count):
            self.extras.append({column: values[index] for column, values in outcome.extras.items()})
            if outcome.failure:
                self.failures.append((where, outcome.failure))
        self.metrics += [(name, value, count) for name, value in outcome.metrics]

    @classmethod
    def concatenate(cls, shards: Sequence[RewardResults]) -> RewardResults:
        """The results for a batch, from those for its consecutive `shards`: one from each rank, or each worker."""
        joined = cls()
        for shard in shards:
            joined.scores += shard.scores
            joined.extras += shard.extras
            joined.failures += shard.failures
            joined.metrics += shard.metrics
            joined.batch_failure = joined.batch_failure or shard.batch_failure
        return joined


def call_with_retries(call: RewardCall, batch: Sequence[RewardInput]) -> RewardResults:
    """Score `batch` with one `call`. If that fails, retry each row, and then each completion of a row that fails."""
    results = RewardResults()
    if not batch:
        return results
    batch_outcome = call(batch)
    if not batch_outcome.failure:
        results.add(batch_outcome, batch[0].where)
        return results

    results.batch_failure = batch_outcome.failure
    retrier = _Retrier(call, batch_outcome)
    for row in batch:
        # If the batch is one row, then that row's call is the one that has just failed.
        outcomes = retrier.retry_row(row) if len(batch) > 1 else retrier.retry_completions(row)
        for outcome in outcomes:
            results.add(outcome, row.where)
    return results


class _Retrier:
    """The retries of one failed batch, which share the limits `MAX_TIMEOUTS` and `RETRY_SECONDS`."""

    def __init__(self, call: RewardCall, batch_outcome: CallOutcome) -> None:
        self._call = call
        self._batch_outcome = batch_outcome
        self._deadline = time.monotonic() + RETRY_SECONDS
        self._timeouts = 0

    def retry_row(self, row: RewardInput) -> list[CallOutcome]:
        """One outcome for all of `row` if that call works, or else one for each completion."""
        outcome = self._retry(row, range(len(row.texts)))
        return self.retry_completions(row) if outcome.failure else [outcome]

    def retry_completions(self, row: RewardInput) -> list[CallOutcome]:
        """An outcome for each completion of `row`, from calls that tell apart those that fail."""
        outcomes = [self._retry(row, [index]) for index in range(len(row.texts))]
        survivors = [index for index, outcome in enumerate(outcomes) if not outcome.failure]
        if not 1 < len(survivors) < len(outcomes):
            return outcomes

        # A function may compare a row's completions with each other, so those that work are scored together again.
        together = self._retry(row, survivors)
        if not together.failure:
            for position, index in enumerate(survivors):
                extras = {column: [values[position]] for column, values in together.extras.items()}
                outcomes[index] = replace(together, scores=[together.scores[position]], extras=extras)
        return outcomes

    def _retry(self, row: RewardInput, indices: Sequence[int]) -> CallOutcome:
        """Call the reward on some of a row's completions. Past a limit, they fail as the batch did, with no call."""
        if self._timeouts >= MAX_TIMEOUTS or time.monotonic() > self._deadline:
            return replace(self._batch_outcome, scores=[None] * len(indices))
        texts = [row.texts[index] for index in indices]
        ids = [row.ids[index] for index in indices]
        outcome = self._call([replace(row, texts=texts, ids=ids)])
        if not outcome.timed_out:
            self._timeouts = 0
        elif len(indices) == 1:
            self._timeouts += 1
        return outcome
