"""One reward's results for a batch, put together from its calls, workers and ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rewards.runners.in_process import CallOutcome


class Failure(NamedTuple):
    """The `reason` why a completion got no score, and `where` its row is."""

    where: str
    reason: str


@dataclass
class RewardResults:
    """One reward's results for a sequence of completions, collected from one or more calls.

    Attributes:
        scores: The score of each completion, or None where it has none.
        extras: For each completion, the values that `log_extra` was given, by column.
        failures: Those of the completions that failed, by their index in `scores`.
        metrics: Each logged metric as (name, value, the number of completions that the value stands for).
        batch_failure: Why the call on the full batch failed, if it did and was then retried.
        outage: The last failure, if the function was given up because it had stopped working for any input.
    """

    scores: list[float | None] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)
    metrics: list[tuple[str, float, int]] = field(default_factory=list)
    batch_failure: str | None = None
    outage: Failure | None = None

    def add(self, outcome: CallOutcome, where: str) -> None:
        """Append the `outcome` of one call. If it failed, `where` is the location to report."""
        for index, score in enumerate(outcome.scores):
            if outcome.failure:
                self.failures[len(self.scores)] = Failure(where, outcome.failure)
            self.scores.append(score)
            self.extras.append({column: values[index] for column, values in outcome.extras.items()})
        self.metrics += [(name, value, len(outcome.scores)) for name, value in outcome.metrics]

    @classmethod
    def concatenate(cls, shards: Sequence[RewardResults]) -> RewardResults:
        """The results for a batch, from those for its consecutive `shards`: one from each rank, or each worker."""
        joined = cls()
        for shard in shards:
            joined.failures |= {len(joined.scores) + index: failure for index, failure in shard.failures.items()}
            joined.scores += shard.scores
            joined.extras += shard.extras
            joined.metrics += shard.metrics
            joined.batch_failure = joined.batch_failure or shard.batch_failure
            joined.outage = joined.outage or shard.outage
        return joined

    def sorted_by(self, keys: Sequence[int]) -> RewardResults:
        """The same results in the order of `keys`, which has one for each completion. Equal keys keep their order."""
        order = sorted(range(len(self.scores)), key=keys.__getitem__)
        return replace(
            self,
            scores=[self.scores[old] for old in order],
            extras=[self.extras[old] for old in order],
            failures={new: self.failures[old] for new, old in enumerate(order) if old in self.failures},
        )
