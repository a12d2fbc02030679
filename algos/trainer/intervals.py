"""After which steps a run logs, evaluates and saves."""

from __future__ import annotations

import math
from dataclasses import dataclass

from algos.outputs.options import CheckpointOptions, OutputOptions
from algos.trainer.options import EvaluationOptions
from algos.trainer.step_schedule import Schedule


@dataclass(frozen=True)
class Intervals:
    """The `output`, `evaluation` and `checkpoints` flags, applied to the run's `schedule`."""

    schedule: Schedule
    output: OutputOptions
    evaluation: EvaluationOptions
    checkpoints: CheckpointOptions

    @property
    def logging_steps(self) -> int:
        """The steps between lines in the terminal and in trackers."""
        return self._in_steps(self.output.logging_steps)

    @property
    def saves_at_all(self) -> bool:
        """Whether any step is due for a checkpoint."""
        if self.checkpoints.save_strategy == "steps":
            return 0 < self._in_steps(self.checkpoints.save_steps) <= self.schedule.steps
        return self.checkpoints.save_strategy == "epoch"

    def saves_after(self, step: int) -> bool:
        """Whether a checkpoint is due after `step`, whatever an evaluation gives."""
        if not self.saves_at_all:
            return False
        if self.checkpoints.save_strategy == "epoch":
            return self.schedule.ends_epoch(step) or step == self.schedule.steps
        return step % self._in_steps(self.checkpoints.save_steps) == 0

    def evaluates_after(self, step: int) -> bool:
        """Whether an evaluation is due after `step`. Step 0 is before training."""
        options = self.evaluation
        schedule = self.schedule
        if options.eval_strategy == "no":
            return False
        if step == 0:
            return options.eval_on_start
        if step == schedule.steps:
            return True
        if options.eval_strategy == "epoch":
            return schedule.ends_epoch(step) and step >= schedule.steps_in(options.eval_delay)
        default = self.logging_steps if options.eval_strategy == "steps" else schedule.steps
        return step % self._in_steps(options.eval_steps or default) == 0 and step >= options.eval_delay

    def _in_steps(self, interval: float) -> int:
        return math.ceil(interval * self.schedule.steps) if interval < 1 else int(interval)
