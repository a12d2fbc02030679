"""The `episodes/` and `tools/` metrics of multi-turn samples. The latter have TRL's names and meanings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from rollout import Group, completions_of

_ENDINGS = ("done", "max_turns", "max_length", "timeout", "error")


def describe_episodes(groups: Sequence[Group]) -> dict[str, float]:
    """The metrics of all episodes in `groups`, with the failed and the greedy ones. Single turns have none."""
    samples = completions_of(groups) + [group.greedy for group in groups if group.greedy]
    episodes = [sample.episode for sample in samples if sample.episode]
    if not episodes:
        return {}

    endings: Counter[str] = Counter(episode.ending for episode in episodes)
    calls = sum(episode.tool_calls for episode in episodes)
    failed_calls = sum(episode.tool_errors for episode in episodes)
    observed_tokens = [
        sample.length - sample.episode.opening_tokens - sample.episode.sampled_tokens
        for sample in samples
        if sample.episode and not sample.episode.failed
    ]
    metrics = {
        "episodes/count": len(episodes),
        "episodes/mean_turns": fmean(episode.turns for episode in episodes),
        "episodes/max_turns": max(episode.turns for episode in episodes),
        "episodes/mean_observation_tokens": fmean(observed_tokens or [0]),
        "episodes/cut_observations": sum(episode.cut_observations for episode in episodes),
        "episodes/timeouts": endings["timeout"],
        "episodes/errors": endings["error"],
    }
    metrics |= {f"episodes/ended/{ending}": endings[ending] / len(episodes) for ending in _ENDINGS}
    if calls or any(group.chat and group.chat.tools for group in groups):
        metrics["episodes/tool_calls"] = calls
        metrics["episodes/tool_errors"] = failed_calls
        metrics["tools/call_frequency"] = calls / len(episodes)
        metrics["tools/failure_frequency"] = failed_calls / max(1, calls)
    return metrics
