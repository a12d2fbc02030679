"""Scaling rewards by their standard deviation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import mean, stdev

from rollout import Group, completions_of


def reward_scale(rewards: Sequence[float]) -> float:
    """The standard deviation of `rewards`, with TRL's 1e-4 added, so that it can be divided by."""
    return (stdev(rewards) if len(rewards) > 1 else 0.0) + 1e-4


def normalize_then_sum(groups: Sequence[Group], weights: Mapping[str, float]) -> None:
    """Set GDPO's advantages: normalize each reward within its group, add them up, and scale the sums over the step.

    Args:
        groups: All of the step's groups, scored. A completion with no reward keeps the advantage that it has.
        weights: The weight of each reward in the sum, by its name, as in `Step.reward_weights`.
    """
    sums = {completion: 0.0 for completion in completions_of(groups) if completion.reward is not None}
    for group in groups:
        for name, weight in weights.items():
            scores = {completion: completion.scores.get(name) for completion in group.completions}
            given = {completion: score for completion, score in scores.items() if score is not None}
            if not given:
                continue
            baseline = mean(given.values())  # exact, so that equal scores give exactly 0
            scale = reward_scale(list(given.values()))
            for completion, score in given.items():
                sums[completion] += weight * (score - baseline) / scale

    step_scale = reward_scale(list(sums.values()))
    for completion, total in sums.items():
        completion.advantage = total / step_scale  # each group's sums have a mean of 0 already
