"""The `wait/` metrics, which say what held the trainer up, and the `staleness` of a step's samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import fmean

from algos.trainer.collector import Collector
from rollout import Group, completions_of


def overlap_metrics(
    step: int, groups: Sequence[Group], times: Mapping[str, float], max_staleness: int, collector: Collector
) -> dict[str, float]:
    """Every rank calls this at the end of `step`, with the `groups` that it has trained on and its phases' `times`."""
    rollout = collector.rollout
    metrics = {
        "wait/sampling_time": times["sampling_time"] if rollout.is_remote else 0.0,  # otherwise that time is work
        "wait/rewards_time": times["rewards_time"],
        "wait/sync_time": times["sync_time"],
    }
    if rollout.is_remote:
        idle_seconds = min(collector.ranks.gather(rollout.idle_seconds()))
        metrics["wait/sampler_idle_time"] = min(idle_seconds, times["step_time"])  # it also runs between steps
    versions = [sample.policy_version for sample in completions_of(groups) if sample.policy_version is not None]
    if max_staleness and versions:
        metrics["staleness"] = step - 1 - fmean(versions)
    return metrics
