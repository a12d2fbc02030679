"""Warning about rewards that fail, and deciding when the failures should stop the run."""

from __future__ import annotations

import logging
from collections import Counter

from rewards.runners.retries import RewardResults
from sharding import UserError

log = logging.getLogger("policy_zoo")

MAX_BAD_BATCHES = 3  # in a row. A batch is bad if the reward fails for more than half of its completions.


class RewardFailureMonitor:
    """Follows each reward's failures from batch to batch.

    Every rank shows it the same results, so all ranks decide to stop at the same batch.
    """

    def __init__(self) -> None:
        self._bad_batches: dict[str, int] = {}  # by reward: how many of the latest batches in a row were bad
        self._batches_with_failures: Counter[str] = Counter()

    def record(self, name: str, results: RewardResults) -> UserError | None:
        """Take note of one batch's `results` for the reward `name`, and return an error if the run should stop.

        It should stop if the reward fails for all of its first batch, or for most of `MAX_BAD_BATCHES` in a row.
        """
        failed = len(results.failures)
        total = len(results.scores)
        is_first_batch = name not in self._bad_batches
        if failed > total / 2:
            self._bad_batches[name] = self._bad_batches.get(name, 0) + 1
        else:
            self._bad_batches[name] = 0

        if is_first_batch and failed > 0 and failed == total:
            return _fatal_error(name, "every completion", results)
        if self._bad_batches[name] >= MAX_BAD_BATCHES:
            return _fatal_error(name, f"most completions of {MAX_BAD_BATCHES} batches in a row", results)
        if failed or results.batch_failure:
            self._warn(name, results)
        return None

    def _warn(self, name: str, results: RewardResults) -> None:
        """Warn only the 1st, 2nd, 4th, 8th, ... time, because the metrics have the counts."""
        self._batches_with_failures[name] += 1
        is_power_of_two = self._batches_with_failures[name].bit_count() == 1
        if not is_power_of_two:
            return
        if not results.failures:
            log.warning("The reward %s failed for a batch, but worked when retried:\n%s", name, results.batch_failure)
            return
        where, reason = results.failures[0]
        log.warning(
            "The reward %s failed for %d of %d completions, which get no score from it. For %s:\n%s",
            name,
            len(results.failures),
            len(results.scores),
            where,
            reason,
        )


def _fatal_error(name: str, extent: str, results: RewardResults) -> UserError:
    where, reason = results.failures[0]
    return UserError(f"The reward {name} failed for {extent}. Fix it. For {where}:\n{reason}")
