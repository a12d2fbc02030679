"""Warnings about a run that goes on without learning."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from rollout import Group

log = logging.getLogger("policy_zoo")

PATIENCE = 10  # batches


class NoSignal:
    """Watches for batches in which every group's rewards are equal."""

    def __init__(self, batches: int) -> None:
        self.patience = max(2, min(PATIENCE, batches))
        self.in_a_row = 0

    def note(self, groups: Sequence[Group], metrics: dict[str, float]) -> None:
        flat = metrics.get("frac_reward_zero_std") == 1 and not any(c.advantage for g in groups for c in g.completions)
        self.in_a_row = self.in_a_row + 1 if flat else 0
        if self.in_a_row == self.patience or (self.in_a_row and self.in_a_row % (10 * PATIENCE) == 0):
            log.warning(
                "Nothing is being learned: for %d batches, every group's rewards were equal. %s",
                self.in_a_row,
                _cause(groups, metrics),
            )


def _cause(groups: Sequence[Group], metrics: dict[str, float]) -> str:
    if "reward" not in metrics:
        return "No reward function gave a score. Try them with --check."
    if all(len({tuple(c.ids) for c in (*g.completions, g.greedy) if c}) == 1 for g in groups):
        return "A prompt's samples are all the same. Raise --temperature, or loosen --top_k and --top_p."
    if (cut := metrics["completions/clipped_ratio"]) > 0.5:
        return f"{cut:.0%} of the samples were cut off, perhaps before their answer. Raise --max_completion_length."
    return (
        f"The mean reward is {metrics['reward']:.3g}: the task is too hard or too easy, or the reward does not find "
        "the answer. Try it with --check, and read completions.jsonl."
    )
