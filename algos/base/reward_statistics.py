"""What an evaluation says beyond its mean rewards: their standard errors, and pass@k (arXiv 2107.03374)."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from rollout import Completion, Group

WEIGHTED_SUM = "reward"  # what `--pass_reward` calls the sum of all rewards


@dataclass(frozen=True)
class ClusteredMean:
    """The mean of scores that come in clusters. A prompt's samples are not independent, so they form one cluster.

    Attributes:
        clusters: The sum and the number of the scores in each, by any key. None of them is empty.
    """

    clusters: Mapping[Hashable, tuple[float, int]]

    @classmethod
    def of(cls, scores: Mapping[Any, Iterable[float | None]]) -> ClusteredMean:
        """From each cluster's `scores`, of which those that are None are left out."""
        given = {key: [score for score in cluster if score is not None] for key, cluster in scores.items()}
        return cls({key: (math.fsum(cluster), len(cluster)) for key, cluster in given.items() if cluster})

    @cached_property
    def mean(self) -> float:
        """The mean of all scores."""
        return math.fsum(total for total, _ in self.clusters.values()) / self.count

    @property
    def stderr(self) -> float | None:
        """The mean's standard error, or None with fewer than two clusters.

        For clusters of one size, it is the standard deviation of their means, over the square root of their number.
        """
        return math.hypot(*self._influences().values()) if len(self.clusters) > 1 else None

    def stderr_of_change(self, earlier: ClusteredMean) -> float | None:
        """The standard error of this mean minus the `earlier` one. Clusters that have the same key are paired."""
        if min(len(self.clusters), len(earlier.clusters)) < 2:
            return None
        before = earlier._influences()
        after = self._influences()
        return math.hypot(*(after.get(key, 0.0) - before.get(key, 0.0) for key in before | after))

    @cached_property
    def count(self) -> int:
        """The number of scores."""
        return sum(count for _, count in self.clusters.values())

    def _influences(self) -> dict[Hashable, float]:
        """How far each cluster pulls the mean, with Bessel's correction."""
        scale = math.sqrt(len(self.clusters) / (len(self.clusters) - 1)) / self.count
        return {key: scale * (total - count * self.mean) for key, (total, count) in self.clusters.items()}


def means_by_reward(samples: Sequence[Sequence[Completion]]) -> dict[str, ClusteredMean]:
    """The weighted sum and each reward, by the name of their mean's metric, from the `samples` for each prompt."""
    by_prompt = dict(enumerate(samples))
    means = {"reward": ClusteredMean.of({key: [one.reward for one in group] for key, group in by_prompt.items()})}
    for name in dict.fromkeys(name for group in samples for one in group for name in one.scores):
        scores = {key: [one.scores.get(name) for one in group] for key, group in by_prompt.items()}
        means[f"rewards/{name}/mean"] = ClusteredMean.of(scores)
    return {metric: mean for metric, mean in means.items() if mean.clusters}


def stderr_metric(metric: str) -> str:
    """The name under which the standard error of `metric` is logged."""
    return metric.removesuffix("mean") + "stderr" if metric.endswith("/mean") else f"{metric}_stderr"


def standard_errors(groups: Sequence[Group]) -> dict[str, float | None]:
    """`reward_stderr` and each `rewards/NAME/stderr` of `groups`. One is None with fewer than two scored prompts."""
    means = means_by_reward([group.completions for group in groups])
    return {stderr_metric(metric): mean.stderr for metric, mean in means.items()}


def pass_at_k(groups: Sequence[Group], k: int, judge: str | None, threshold: float) -> float | None:
    """The chance that at least one of `k` samples for a prompt is right, or None if no prompt has a score.

    A sample with no score counts as wrong. A prompt with no score at all is left out.

    Args:
        groups: Each has at least `k` samples.
        k: The number of tries.
        judge: The name of the reward that decides, or `WEIGHTED_SUM`, or None for the first reward.
        threshold: A sample is right if that reward gives it at least this.
    """
    chances = []
    for group in groups:
        scores = [_judged_score(sample, judge) for sample in group.completions]
        given = [score for score in scores if score is not None]
        if given:
            not_right = len(scores) - sum(score >= threshold for score in given)
            chances.append(1 - math.comb(not_right, k) / math.comb(len(scores), k))
    return fmean(chances) if chances else None


def judged_prompts(groups: Sequence[Group], judge: str | None) -> int:
    """How many of `groups` count in `pass_at_k`, as `judge` has scored at least one of their samples."""
    return sum(any(_judged_score(sample, judge) is not None for sample in group.completions) for group in groups)


def _judged_score(sample: Completion, judge: str | None) -> float | None:
    if judge is None:
        return next(iter(sample.scores.values()), None)
    return sample.reward if judge == WEIGHTED_SUM else sample.scores.get(judge)
