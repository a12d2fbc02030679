"""The run's length, and the number of rows that each step draws. Steps count from 1."""

from __future__ import annotations

import math

from algos.trainer.lr_schedule import make_lr_schedule
from algos.trainer.options import DEFAULT_PROMPTS_PER_STEP, MAX_STEPS, TrainingOptions
from sharding import UserError


class Schedule:
    """Everything here is a function of the step's number, so a checkpoint stores none of it.

    Args:
        options: The training flags.
        rows: The number of training rows.
        num_iterations: Optimizer steps on each batch of rows.

    Attributes:
        steps: The optimizer steps in the run.
        learning_rate: A function from a step's number to its learning rate.
    """

    def __init__(self, options: TrainingOptions, rows: int, num_iterations: int) -> None:
        self.rows = rows
        self.num_iterations = num_iterations
        self.prompts_per_step = options.prompts_per_step or DEFAULT_PROMPTS_PER_STEP
        self._batches_per_epoch = math.ceil(rows / self.prompts_per_step)
        self.steps_per_epoch = self._batches_per_epoch * num_iterations
        steps_by_epochs = math.ceil(options.num_train_epochs * self.steps_per_epoch)
        self.steps = options.max_steps if options.max_steps > 0 else steps_by_epochs
        if self.steps > MAX_STEPS:
            raise UserError(
                f"--num_train_epochs {options.num_train_epochs:g} is {self.steps:,} steps on this data, over the limit "
                f"of {MAX_STEPS:,}. Lower it, or give --max_steps."
            )
        self.learning_rate = make_lr_schedule(options, self.steps)

    def new_rows(self, step: int) -> int:
        """The rows that `step` draws: 0 if it reuses the last batch. An epoch's last batch takes what is left."""
        batch, iteration = divmod(step - 1, self.num_iterations)
        if iteration > 0:
            return 0
        drawn_in_epoch = batch % self._batches_per_epoch * self.prompts_per_step
        return min(self.prompts_per_step, self.rows - drawn_in_epoch)

    def next_batch_step(self, step: int) -> int | None:
        """After a `step` that has drawn rows, the next one that does, or None if the run ends first."""
        following = step + self.num_iterations
        return following if following <= self.steps else None
