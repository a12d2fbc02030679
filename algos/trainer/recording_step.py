"""A `Step` that remembers all of its samples, for the logs."""

from __future__ import annotations

from collections.abc import Sequence

from algos.trainer.step_context import StepContext
from rollout import Group, Sampling


class RecordingStep(StepContext):
    """It keeps the groups that it has `sampled`, whatever the algorithm does with them."""

    sampled: Sequence[Group] = ()

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        groups = super().sample(rows, sampling, count, greedy)
        self.sampled = [*self.sampled, *groups]
        return groups
