"""One reward's results for a batch, put together from its calls, workers and ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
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
        """The results for a batch, from those for its consecutive `shards`, such as its rows."""
        joined = cls()
        for shard in shards:
            joined.failures |= {len(joined.scores) + index: failure for index, failure in shard.failures.items()}
            joined.scores += shard.scores
            joined.extras += shard.extras
            joined.metrics += shard.metrics
            joined.batch_failure = joined.batch_failure or shard.batch_failure
            joined.outage = joined.outage or shard.outage
        return joined

    def split(self, sizes: Sequence[int]) -> list[RewardResults]:
        """The results of consecutive rows with these `sizes`. The first keeps what belongs to no single row."""
        parts = []
        for start, end in pairwise(accumulate(sizes, initial=0)):
            failures = {index - start: self.failures[index] for index in range(start, end) if index in self.failures}
            parts.append(RewardResults(self.scores[start:end], self.extras[start:end], failures))
        if parts:
            parts[0] = replace(parts[0], metrics=self.metrics, batch_failure=self.batch_failure, outage=self.outage)
        return parts

    @classmethod
    def of_scores(cls, scores: list[float | None]) -> RewardResults:
        """Results that are nothing but `scores`."""
        return cls(scores, [{} for _ in scores])

    def to_json(self) -> dict[str, Any]:
        """As plain data, for a checkpoint. Results with an `outage` are never stored."""
        return {
            "scores": list(self.scores),
            "extras": [dict(extras) for extras in self.extras],
            "failures": [[index, failure.where, failure.reason] for index, failure in self.failures.items()],
            "metrics": [list(metric) for metric in self.metrics],
            "batch_failure": self.batch_failure,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> RewardResults:
        """The results for which `to_json` gave `data`."""
        return cls(
            scores=list(data["scores"]),
            extras=[dict(extras) for extras in data["extras"]],
            failures={index: Failure(where, reason) for index, where, reason in data["failures"]},
            metrics=[(name, value, completions) for name, value, completions in data["metrics"]],
            batch_failure=data["batch_failure"],
        )
