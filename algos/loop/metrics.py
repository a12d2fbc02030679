"""Statistics of sampled groups, under TRL's names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from rollout import Group


def _moments(mean_name: str, std_name: str, scores: Iterable[float | None]) -> dict[str, float]:
    if not (values := [score for score in scores if score is not None]):
        return {}
    return {mean_name: fmean(values), std_name: stdev(values) if len(values) > 1 else 0.0}


def _lengths(name: str, lengths: list[int]) -> dict[str, float]:
    summaries = {"mean": fmean(lengths), "min": min(lengths), "max": max(lengths)} if lengths else {}
    return {f"completions/{kind}_{name}": summaries.get(kind, 0) for kind in ("mean", "min", "max")}


def describe_samples(groups: Sequence[Group]) -> dict[str, float]:
    """Nothing for completions that were given and not sampled."""
    if not (samples := [c for group in groups for c in group.completions if c.sampling_logps]):
        return {}
    metrics = _moments("reward", "reward_std", (sample.reward for sample in samples))
    for name in samples[0].scores:
        metrics |= _moments(f"rewards/{name}/mean", f"rewards/{name}/std", (s.scores[name] for s in samples))
    metrics |= _moments("greedy_reward", "greedy_reward_std", (g.greedy.reward for g in groups if g.greedy))
    metrics["frac_reward_zero_std"] = fmean(
        len({c.reward for c in (*group.completions, group.greedy) if c} - {None}) <= 1 for group in groups
    )
    metrics["frac_identical_samples"] = fmean(
        len({tuple(c.ids) for c in (*group.completions, group.greedy) if c}) == 1 for group in groups
    )
    if advantages := [sample.advantage for sample in samples if sample.advantage is not None]:
        metrics["frac_zero_advantage"] = fmean(advantage == 0 for advantage in advantages)
    metrics["completions/clipped_ratio"] = fmean(not sample.finished for sample in samples)
    metrics |= _lengths("length", [len(sample.ids) for sample in samples])
    return metrics | _lengths("terminated_length", [len(sample.ids) for sample in samples if sample.finished])
