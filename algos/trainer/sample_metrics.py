"""The reward and length metrics of sampled groups, under TRL's names."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, stdev

from algos.trainer.episode_metrics import describe_episodes
from rollout import Completion, Group, completions_of


def describe_samples(groups: Sequence[Group]) -> dict[str, float]:
    """The metrics of `groups`. There are none for completions that the data set gave."""
    samples = [completion for completion in completions_of(groups) if completion.is_sampled]
    if not samples:
        return {}

    metrics = _mean_and_std("reward", "reward_std", [sample.reward for sample in samples])
    reward_names = dict.fromkeys(name for sample in samples for name in sample.scores)
    for name in reward_names:
        scores = [sample.scores.get(name) for sample in samples]
        metrics |= _mean_and_std(f"rewards/{name}/mean", f"rewards/{name}/std", scores)
    greedy_rewards = [group.greedy.reward for group in groups if group.greedy]
    metrics |= _mean_and_std("greedy_reward", "greedy_reward_std", greedy_rewards)

    if reward_names or "reward" in metrics:  # a run without rewards has none to compare
        metrics["frac_reward_zero_std"] = fmean(_has_equal_rewards(group) for group in groups)
    metrics["frac_identical_samples"] = fmean(_has_identical_samples(group) for group in groups)

    samples = _without_failed(samples)  # the environment has ended those, so they say nothing about the policy
    advantages = [sample.advantage for sample in samples if sample.advantage is not None]
    if advantages:
        metrics["frac_zero_advantage"] = fmean(advantage == 0 for advantage in advantages)

    metrics["completions/clipped_ratio"] = fmean([not sample.finished for sample in samples] or [0])
    metrics |= _length_metrics("length", [sampled_length(sample) for sample in samples])
    metrics |= _length_metrics("terminated_length", [sampled_length(sample) for sample in samples if sample.finished])
    return metrics | describe_episodes(groups)


def sampled_length(completion: Completion) -> int:
    """The tokens in `completion`, without an environment's. Unlike the mask, this stays if a sample is left out."""
    return completion.episode.sampled_tokens if completion.episode else completion.length


def _without_failed(samples: list[Completion]) -> list[Completion]:
    return [sample for sample in samples if not sample.failed]


def _mean_and_std(mean_name: str, std_name: str, scores: list[float | None]) -> dict[str, float]:
    values = [score for score in scores if score is not None]
    if not values:
        return {}
    return {mean_name: fmean(values), std_name: stdev(values) if len(values) > 1 else 0.0}


def _length_metrics(name: str, lengths: list[int]) -> dict[str, float]:
    return {
        f"completions/mean_{name}": fmean(lengths) if lengths else 0,
        f"completions/min_{name}": min(lengths, default=0),
        f"completions/max_{name}": max(lengths, default=0),
    }


def _with_greedy(group: Group) -> list[Completion]:
    return [*group.completions, group.greedy] if group.greedy else group.completions


def _has_equal_rewards(group: Group) -> bool:
    rewards = {completion.reward for completion in _with_greedy(group) if completion.reward is not None}
    return len(rewards) <= 1


def _has_identical_samples(group: Group) -> bool:
    return len({completion.ids_hash for completion in _without_failed(_with_greedy(group))}) == 1
