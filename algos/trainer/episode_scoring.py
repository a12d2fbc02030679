"""Scoring groups of episodes, of which the failed ones get no reward."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from rewards import EpisodeInput, RewardInput, Score, Scores
from rollout import EpisodeRunner, Group
from sharding import UserError

log = logging.getLogger("policy_zoo")


def episode_reward_input(group: Group, runner: EpisodeRunner) -> RewardInput:
    """What the rewards get of `group`: the episodes that have not failed."""
    completions = [completion for completion in group.completions if not completion.failed]
    episodes = [
        EpisodeInput(
            episode.prompt, episode.messages, episode.rewards, runner.instance_of(completion), completion.mask_array
        )
        for completion in completions
        if (episode := completion.episode)
    ]
    texts = [completion.text for completion in completions]
    ids = [completion.ids_array for completion in completions]
    return RewardInput(group.prompt, group.columns, texts, ids, group.where, episodes, runner.rank_of(group))


def with_failed_episodes(scores: Scores, groups: Sequence[Group], reward_names: Sequence[str]) -> Scores:
    """The `scores` of the other episodes, with an empty score in the place of each failed one."""
    by_row = []
    for group, of_row in zip(groups, scores.by_row, strict=True):
        given = iter(of_row)
        by_row.append(
            [
                Score(None, dict.fromkeys(reward_names), {}) if completion.failed else next(given)
                for completion in group.completions
            ]
        )
    return replace(scores, by_row=by_row)


class EpisodeFailureMonitor:
    """Warns of episodes that hang or raise, and decides when they should stop the run, as is done for a reward."""

    def __init__(self) -> None:
        self._batches_with_failures = 0

    def record(self, groups: Sequence[Group], max_failures: int) -> UserError | None:
        """Take note of one batch, and return an error if more than `max_failures` of its episodes have failed."""
        episodes = [(group.where, item.episode) for group in groups for item in group.completions if item.episode]
        failures = [(where, episode.error) for where, episode in episodes if episode.failed]
        if not failures:
            return None
        where, reason = failures[0]
        extent = "every episode" if len(failures) == len(episodes) else f"{len(failures)} of {len(episodes)} episodes"
        if len(failures) > max_failures:
            return UserError(
                f"The environment or a tool hung or raised in {extent}. Fix it, or if it is only slow, raise "
                f"--environment_timeout. For {where}:\n{reason}"
            )
        self._batches_with_failures += 1
        if self._batches_with_failures.bit_count() == 1:  # the 1st, 2nd, 4th, ... time, as the metrics have the counts
            log.warning(
                "The environment or a tool hung or raised in %s, which are left out. For %s:\n%s", extent, where, reason
            )
        return None
