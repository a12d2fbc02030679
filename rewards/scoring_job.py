"""One rank's rows of a batch, from the first that is sampled until `Scorer.finish` takes their scores."""

from __future__ import annotations

from typing import Any

from rewards.inputs import RewardInput, TrainingProgress


class ScoringJob:
    """The scoring of this rank's rows of one batch. `Scorer.begin` makes it, and `Scorer.finish` ends it."""

    def __init__(self, progress: TrainingProgress, max_rows: int | None, ahead: bool = False) -> None:
        self.ahead = ahead
        self._progress = progress
        self._max_rows = max_rows
        self._rows: dict[int, RewardInput] = {}

    def add(self, index: int, reward_input: RewardInput, stored: Any = None) -> None:
        """Add `reward_input`, the row at `index` of the whole batch, with any results that were `stored` for it."""
        self._rows[index] = reward_input

    def seal(self) -> None:
        """Declare that no more rows will come."""

    def wait(self) -> None:
        """Block until the background calls have ended."""

    def stored(self) -> dict[int, Any] | None:
        """The results to keep in a checkpoint, by row. None if scores that need live environments are missing."""
        if any(row.has_environments for row in self._rows.values()):
            return None
        return {index: {} for index in self._rows}
