"""What the Scorer returns, and how the rewards' results are combined into it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, mean
from typing import Any

from rewards.runners.results import RewardResults


@dataclass(frozen=True)
class Score:
    """What the rewards gave one completion.

    Attributes:
        reward: The weighted sum over the rewards, or None if none of them scored the completion. A reward that gave
            it no score counts as that reward's mean over the completions of the same row.
        by_function: Each reward's score before weighting, by the reward's name. None where it gave no score.
        extras: The values that the functions passed to `log_extra` for this completion, by column.
        failed: The names of the rewards that failed for it. One that returned None has not failed.
    """

    reward: float | None
    by_function: dict[str, float | None]
    extras: dict[str, Any]
    failed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scores:
    """What `Scorer.score` and `Scorer.finish` return for a batch.

    Attributes:
        by_row: For each row of the batch, a `Score` for each of its completions.
        metrics: The count `rewards/NAME/failures` for each reward, and the mean over completions of each metric that
            a reward logged, such as with `log_metric`.
    """

    by_row: list[list[Score]]
    metrics: dict[str, float]


def row_scores(results: Mapping[str, RewardResults], weights: Mapping[str, float], indices: range) -> list[Score]:
    """The scores of one row's completions, which are at `indices` in each reward's `results`."""
    # A missing score counts as the row's mean, so that it neither helps nor hurts its completion.
    row_means = {}
    for name, reward_results in results.items():
        of_row = reward_results.scores[indices.start : indices.stop]
        if None in of_row:  # an exact mean is slow, and few rows need one
            given = [score for score in of_row if score is not None]
            row_means[name] = mean(given) if given else 0.0

    scores = []
    for index in indices:
        by_function = {}
        extras = {}
        for name, reward_results in results.items():
            by_function[name] = reward_results.scores[index]
            extras.update(reward_results.extras[index])
        failed = tuple(name for name, reward_results in results.items() if index in reward_results.failures)
        scores.append(Score(_weighted_sum(by_function, weights, row_means), by_function, extras, failed))
    return scores


def _weighted_sum(
    by_function: dict[str, float | None], weights: Mapping[str, float], defaults: dict[str, float]
) -> float | None:
    if all(score is None for score in by_function.values()):
        return None
    return sum(weights[name] * (defaults[name] if score is None else score) for name, score in by_function.items())


def mean_metrics(results: Mapping[str, RewardResults]) -> dict[str, float]:
    """Each reward's count of failures, and each logged metric's mean, weighted by the completions in each call."""
    logged: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for name, reward_results in results.items():
        logged[f"rewards/{name}/failures"] = [(len(reward_results.failures), 1)]
        for metric, value, completions in reward_results.metrics:
            logged[metric].append((value, completions))

    means = {}
    for metric, entries in logged.items():
        values, weights = zip(*entries, strict=True)
        means[metric] = fmean(values, weights)
    return means
