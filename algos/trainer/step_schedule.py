"""The run's length, and which part of which batch each step trains on. Steps count from 1.

A *batch* is the rows that are drawn and collected at once, which TRL calls a generation batch. An epoch goes through
each batch's completions `num_iterations` times, and that sequence is cut into steps. So a step may hold a whole batch,
a part of one, or several.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from algos.trainer.lr_schedule import make_lr_schedule
from algos.trainer.options import MAX_STEPS, TrainingOptions
from sharding import UserError


class Origin(NamedTuple):
    """Where the present batch sizes began: after so many steps and rows. A resume with other sizes moves it.

    The `rows` include those that an epoch has skipped, but not those that an algorithm drew beyond its batches.
    """

    step: int = 0
    rows: int = 0


@dataclass(frozen=True)
class BatchPart:
    """Consecutive completions of one pass over a batch.

    Attributes:
        batch: The batch's number, from 0.
        rows: The rows that the batch draws.
        start: Where the part starts in the pass.
        stop: Where it ends.
        length: The length of the pass. An algorithm may collect more or fewer completions, so only the ratios count.
        is_first: Whether the batch is collected for this part.
        is_last: Whether the batch is used up after it.
    """

    batch: int
    rows: int
    start: int
    stop: int
    length: int
    is_first: bool
    is_last: bool


class Schedule:
    """Everything here is a function of the step's number.

    Args:
        options: The training flags, with their batch sizes settled.
        rows: The number of training rows.
        num_iterations: Passes over each batch.
        num_generations: Completions for each row.
        origin: The steps and rows before these batch sizes.

    Attributes:
        steps: The optimizer steps in the run.
        learning_rate: A function from a step's number to its learning rate.
        epoch_rows: The rows that an epoch draws, which `--dataloader_drop_last` may make fewer than `rows`.
        prompts_per_step: The rows in a full batch.
        regroups: Whether a step is anything other than one whole batch.
    """

    def __init__(
        self,
        options: TrainingOptions,
        rows: int,
        num_iterations: int,
        num_generations: int = 1,
        origin: Origin | None = None,
    ) -> None:
        self.rows = rows
        self.num_iterations = num_iterations
        self.origin = origin or Origin()
        self.prompts_per_step = options.batch_rows(num_generations)
        self._num_generations = num_generations
        self._batch_size = self.prompts_per_step * num_generations
        self._step_size = options.step_completions(num_generations)
        self.regroups = self._step_size != self._batch_size

        self.epoch_rows = rows
        if options.dataloader_drop_last:
            multiple = options.drop_last_multiple or self.prompts_per_step
            self.epoch_rows = rows - rows % multiple or rows
        self.steps_per_epoch = self._steps_for(self.epoch_rows)
        self._epochs_before, drawn = divmod(self.origin.rows, rows)
        self._first_epoch_rows = max(0, self.epoch_rows - drawn)
        self._first_epoch_end = self.origin.step + self._steps_for(self._first_epoch_rows)

        self.steps = options.max_steps if options.max_steps > 0 else self.steps_in(options.num_train_epochs)
        if self.steps > MAX_STEPS:
            raise UserError(
                f"--num_train_epochs {options.num_train_epochs:g} is {self.steps:,} steps on this data, over the limit "
                f"of {MAX_STEPS:,}. Lower it, or give --max_steps."
            )
        self.learning_rate = make_lr_schedule(options, self.steps)

    def steps_in(self, epochs: float) -> int:
        """The step with which the run has made so many `epochs`."""
        offset = self._first_epoch_end - (self._epochs_before + 1) * self.steps_per_epoch  # 0 unless the origin moved
        return max(self.origin.step, offset + math.ceil(epochs * self.steps_per_epoch))

    def ends_epoch(self, step: int) -> bool:
        """Whether `step` is the last of an epoch."""
        return step >= self._first_epoch_end and (step - self._first_epoch_end) % self.steps_per_epoch == 0

    def epochs_at(self, rows_drawn: int) -> float:
        """The passes over the data at the position `rows_drawn` of the stream of rows."""
        epoch, index = divmod(rows_drawn, self.rows)
        return (epoch * self.epoch_rows + min(index, self.epoch_rows)) / self.epoch_rows

    def origin_after(self, step: int) -> Origin:
        """Where other batch sizes begin if they take over after `step`. A batch that has begun counts as used up."""
        if step <= self.origin.step:
            return self.origin
        epoch, _, rows = self._place_of(step)
        batches = self.parts(step)[-1].batch + 1 - self._batches_before(epoch)
        rows_left = max(0, rows - batches * self.prompts_per_step)
        return Origin(step, (self._epochs_before + epoch) * self.rows + self.epoch_rows - rows_left)

    def parts(self, step: int) -> list[BatchPart]:
        """What `step` trains on. An epoch's last step takes what is left."""
        epoch, index, rows = self._place_of(step)
        batches_before = self._batches_before(epoch)
        parts = []
        position = index * self._step_size
        end = min(position + self._step_size, self._completions_for(rows))
        while position < end:
            batch, offset = divmod(position, self._batch_size * self.num_iterations)
            batch_rows = min(self.prompts_per_step, rows - batch * self.prompts_per_step)
            length = self._pass_length(batch_rows)
            iteration, start = divmod(offset, length)
            stop = min(length, start + end - position)
            is_last = iteration == self.num_iterations - 1 and stop == length
            parts.append(BatchPart(batches_before + batch, batch_rows, start, stop, length, offset == 0, is_last))
            position += stop - start
        return parts

    def batches_after(self, step: int, batch: int, collecting_steps: int) -> list[tuple[int, int]]:
        """The batches that follow `batch`, in `step` and in the next `collecting_steps` steps that collect any.

        Each is given as the step that collects it, and its number of rows.
        """
        batches = [(step, part.rows) for part in self.parts(step) if part.is_first and part.batch > batch]
        while collecting_steps and step < self.steps:
            step += 1
            of_step = [(step, part.rows) for part in self.parts(step) if part.is_first]
            batches += of_step
            if of_step:
                collecting_steps -= 1
        return batches

    def describe(self) -> str:
        """The number and the size of the steps, as a sentence."""
        if not self.regroups:
            return f"Steps: {self.steps}, of {self.prompts_per_step} rows each."
        return (
            f"Steps: {self.steps}, of {self._step_size} completions each. "
            f"A generation has {self._batch_size}, for {self.prompts_per_step} row(s)."
        )

    def _place_of(self, step: int) -> tuple[int, int, int]:
        """The epoch of `step`, counted from the origin's, the steps before it in that epoch, and that epoch's rows."""
        if step <= self._first_epoch_end:
            return 0, step - 1 - self.origin.step, self._first_epoch_rows
        full_epochs, index = divmod(step - 1 - self._first_epoch_end, self.steps_per_epoch)
        return full_epochs + 1, index, self.epoch_rows

    def _batches_before(self, epoch: int) -> int:
        if epoch == 0:
            return 0
        return self._batches_for(self._first_epoch_rows) + (epoch - 1) * self._batches_for(self.epoch_rows)

    def _pass_length(self, batch_rows: int) -> int:
        """A short batch is spread over whole steps, so that each of its passes is an update of its own."""
        steps = math.ceil(batch_rows * self._num_generations / self._step_size)
        return min(self._batch_size, steps * self._step_size)

    def _batches_for(self, rows: int) -> int:
        return math.ceil(rows / self.prompts_per_step)

    def _completions_for(self, rows: int) -> int:
        full_batches, rest = divmod(rows, self.prompts_per_step)
        return (full_batches * self._batch_size + self._pass_length(rest)) * self.num_iterations

    def _steps_for(self, rows: int) -> int:
        return math.ceil(self._completions_for(rows) / self._step_size)
