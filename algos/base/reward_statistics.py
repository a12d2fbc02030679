"""What an evaluation says beyond its mean reward: that mean's standard error, and pass@k (arXiv 2107.03374)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from rollout import Completion, Group

WEIGHTED_SUM = "reward"  # what `--pass_reward` calls the sum of all rewards


def reward_stderr(groups: Sequence[Group]) -> float | None:
    """The standard error of the mean reward of the samples in `groups`, or None with fewer than two scored prompts.

    A prompt's samples are not independent, so they form one cluster. If every prompt has as many rewards, this is the
    standard deviation of the prompts' means, over the square root of their number.
    """
    clusters = [group.rewards for group in groups if group.rewards]
    if len(clusters) < 2:
        return None
    rewards = [reward for cluster in clusters for reward in cluster]
    mean = fmean(rewards)
    deviations = [math.fsum(reward - mean for reward in cluster) for cluster in clusters]
    correction = math.sqrt(len(clusters) / (len(clusters) - 1))
    return correction * math.hypot(*deviations) / len(rewards)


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
