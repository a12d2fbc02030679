"""Warning about rewards that fail, and deciding when the failures should stop the run."""

from __future__ import annotations

import logging
from collections import Counter

from rewards.runners.results import RewardResults
from sharding import UserError

log = logging.getLogger("policy_zoo")


class RewardFailureMonitor:
    """Follows each reward's failures from batch to batch.

    Every rank shows it the same results, so all ranks decide to stop at the same batch.
    """

    def __init__(self) -> None:
        self._batches_with_failures: Counter[str] = Counter()

    def record(self, name: str, results: RewardResults, max_failures: int) -> UserError | None:
        """Take note of one batch's `results` for the reward `name`, and return an error if the run should stop.

        It should stop if the reward is down, or has failed for more than `max_failures` completions. An update from the
        other rewards alone would optimize something else than the user asked for.
        """
        failed = len(results.failures)
        total = len(results.scores)
        if results.outage:
            where, reason = results.outage
            return UserError(
                f"The reward {name} has stopped working, and retries did not help. Fix it or the service that it "
                f"calls, or wait longer with --reward_retry_seconds. For {where}:\n{reason}"
            )
        if failed > max_failures:
            where, reason = results.failures[min(results.failures)]
            extent = "every completion" if failed == total else f"{failed} of {total} completions"
            return UserError(
                f"The reward {name} failed for {extent}. Fix it, or have it return None where it has no score. "
                f"For {where}:\n{reason}"
            )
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
        where, reason = results.failures[min(results.failures)]
        log.warning(
            "The reward %s failed for %d of %d completions, which get no score from it. For %s:\n%s",
            name,
            len(results.failures),
            len(results.scores),
            where,
            reason,
        )
