"""`--max_staleness`: the batches that are sampled and scored ahead of the steps that train on them.

With a staleness of N, step s starts the batch of step s + N, before its own update. The first step starts all that
come before that one too. So which weights sample a batch follows from the step's number, and never from timing.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from algos.data.row_stream import RowStream
from algos.outputs.checkpoints.trainer_state import SavedBatch
from algos.trainer.collector import Collector
from algos.trainer.learner import Learner
from algos.trainer.pending_batch import PendingBatch
from algos.trainer.step_schedule import Schedule
from rewards import ScoringJob, TrainingProgress
from rollout import Sampling

log = logging.getLogger("policy_zoo")


@dataclass
class Reservation:
    """The rows that are set aside for a later batch.

    Attributes:
        step: The step that collects the batch.
        position: Where its rows start in the stream.
        row_count: How many they are.
        step_position: Where the rows of that step's first batch start.
        batch: Their samples, once those have been started.
    """

    step: int
    position: int
    row_count: int
    step_position: int
    batch: PendingBatch | None = None


class Lookahead:
    """Keeps the batches of the next `max_staleness` collecting steps in flight. Every rank makes the same calls.

    It cannot call `collect` early, which waits for the scores and may read the policy. So it assumes that a later
    `collect` will first sample its step's rows, and in the way that the present one does.

    Args:
        max_staleness: How many collecting steps it is ahead.
        schedule: Which step collects which batch.
        stream: The training rows.
        collector: What samples and scores.
        learner: What checks the sampler's weights.
    """

    def __init__(
        self, max_staleness: int, schedule: Schedule, stream: RowStream, collector: Collector, learner: Learner
    ) -> None:
        self.max_staleness = max_staleness
        self._schedule = schedule
        self._stream = stream
        self._collector = collector
        self._learner = learner
        self._queue: deque[Reservation] = deque()
        self._newest: Reservation | None = None
        self._misses = 0
        self.commit()

    @property
    def rows_drawn(self) -> int:
        """The stream's position before the first row that no step has collected."""
        return self._queue[0].position if self._queue else self._stream.position

    def take(self, step: int, row_count: int) -> Reservation:
        """The next batch, which `step` collects now. If it is not in flight, this draws its `row_count` rows."""
        return self._queue.popleft() if self._queue else self._reserve(step, row_count)

    def reserve(self, step: int, batch: int) -> None:
        """Set aside the rows of the batches to come, while `step` collects the one with the number `batch`."""
        upcoming = self._schedule.batches_after(step, batch, self.max_staleness)
        for later_step, row_count in upcoming[len(self._queue) :]:
            self._queue.append(self._reserve(later_step, row_count))

    def start_reserved(self, step: int, sampling: Sampling, count: int, greedy: bool) -> None:
        """In `step`, start the reserved batches that have not been started. The other arguments are `Step.sample`'s."""
        collector = self._collector
        waiting = [reservation for reservation in self._queue if reservation.batch is None]
        if waiting and collector.rollout.is_foreign:
            # A stale batch differs from the policy by design, so a probe has to show that the weight sync has worked.
            [row] = self._stream.rows_at(waiting[0].position, 1)
            with collector.ranks.clock.phase("sampling"):
                self._learner.check_sampler(collector.probe(row, sampling))
        for reservation in waiting:
            rows = self._stream.rows_at(reservation.position, reservation.row_count)
            order = collector.order(reservation.step, rows, sampling, count, greedy)
            reservation.batch = collector.start(order, self._job_for(reservation), step - 1, in_background=True)

    def warn_of_miss(self, step: int) -> None:
        """Say that `step` has not asked for what could be sampled ahead. Only the 1st, 2nd, 4th, ... time."""
        self._misses += 1
        if self._misses.bit_count() == 1:
            log.warning(
                "Step %d: the algorithm did not ask for the batch that --max_staleness samples ahead, so it is sampled "
                "now. That has happened %d time(s). The first `sample` in `collect` has to take `step.rows` as they "
                "are, with the same settings in every step.",
                *(step, self._misses),
            )

    def commit(self) -> None:
        """Note what is in flight at the end of a step. If the next one fails, that is what the checkpoint holds."""
        self._committed = list(self._queue)
        self._committed_position = self._stream.position

    def save(self) -> tuple[list[SavedBatch], int]:
        """Wait for the committed batches. Returns those that a resume can use, and the stream's position after them."""
        saved: list[SavedBatch] = []
        for reservation in self._committed:
            batch = reservation.batch.saved(reservation.position, self._collector.ranks) if reservation.batch else None
            if batch is None:
                log.warning(
                    "The batch for step %d is incomplete. A resume samples it and the later ones from newer weights.",
                    reservation.step,
                )
                return saved, reservation.position
            saved.append(batch)
        return saved, self._committed_position

    def restore(self, step: int, batches: Sequence[SavedBatch], position: int) -> None:
        """Go on after `step`, with the `batches` and the `position` that `save` has returned."""
        upcoming = []
        if batches:
            upcoming = self._schedule.batches_after(step, self._schedule.parts(step)[-1].batch, self.max_staleness)
        for (later_step, row_count), saved in zip(upcoming, batches, strict=False):
            self._stream.position = saved.position
            reservation = self._reserve(later_step, row_count)
            rows = self._stream.rows_at(saved.position, row_count)
            reservation.batch = self._collector.resume(saved, rows, self._job_for(reservation))
            self._queue.append(reservation)
        if len(batches) > len(upcoming):  # the run has been shortened
            position = batches[len(upcoming)].position
        self._stream.position = max(self._stream.position, position)  # format 1 has the position before its batch
        self.commit()

    def _reserve(self, step: int, row_count: int) -> Reservation:
        position = self._stream.position
        step_position = self._newest.step_position if self._newest and self._newest.step == step else position
        self._newest = Reservation(step, position, row_count, step_position)
        self._stream.skip(row_count)
        return self._newest

    def _job_for(self, reservation: Reservation) -> ScoringJob:
        """The rewards get the `trainer_state` of the step that collects the batch, as they would without staleness."""
        epoch = self._schedule.epochs_at(reservation.step_position)
        progress = TrainingProgress(reservation.step - 1, self._schedule.steps, epoch)
        return self._collector.scorer.begin(progress, ahead=True)
