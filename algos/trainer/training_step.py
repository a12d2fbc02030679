"""The `Step` of a training step, whose batch may have been sampled ahead."""

from __future__ import annotations

from algos.data.row_stream import RowStream
from algos.trainer.collector import Collector
from algos.trainer.learner import Learner
from algos.trainer.lookahead import Lookahead
from algos.trainer.pending_batch import BatchOrder, PendingBatch
from algos.trainer.recording_step import RecordingStep
from algos.trainer.step_schedule import BatchPart
from rewards import TrainingProgress
from rollout import Group, Sampling, completions_of


class TrainingStep(RecordingStep):
    """What `collect` gets for one batch.

    Args:
        number: The step.
        part: The first part of the batch.
        stream: The training rows.
        collector: What samples and scores.
        learner: What computes the loss.
        lookahead: It has the batch's rows, and may have its samples.
        progress: What rewards get as `trainer_state`.
        expects_refills: Whether `collect` is likely to sample more than once. Those further rounds would have to wait
            for a batch in the background, so that one is started only after them. No result depends on this.
    """

    def __init__(
        self,
        number: int,
        part: BatchPart,
        stream: RowStream,
        collector: Collector,
        learner: Learner,
        lookahead: Lookahead,
        progress: TrainingProgress,
        expects_refills: bool,
    ) -> None:
        reservation = lookahead.take(number, part.rows)
        super().__init__(number, stream, 0, collector, learner, progress)
        self.rows = stream.rows_at(reservation.position, part.rows)
        self._with_tokens = learner.algorithm.reads_all_tokens
        self._batch_number = part.batch
        self._reservation = reservation
        self._lookahead = lookahead
        self._starts_next_at_once = not (expects_refills and collector.rollout.is_remote)

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        groups = super().sample(rows, sampling, count, greedy)
        for completion in completions_of(groups):
            completion.sampled_ahead = completion.policy_version != self.number - 1
        return groups

    def end(self) -> None:
        """Call this after `collect`."""
        if self.asked:
            self._lookahead.start_reserved(self.number, *self.asked[0])

    def _start(self, order: BatchOrder) -> PendingBatch:
        if not self._lookahead.max_staleness or len(self.asked) > 1:
            return self._sample_now(order)

        batch = self._reservation.batch
        is_in_flight = batch is not None and batch.order.is_same_as(order)
        is_predictable = is_in_flight or self._is_for_own_rows(order)
        if not is_predictable or (batch and not is_in_flight):
            self._lookahead.warn_of_miss(self.number)
            batch = None
        batch = batch or self._sample_now(order)
        if is_predictable:
            self._lookahead.reserve(self.number, self._batch_number)
            if self._starts_next_at_once:  # the sampler then has work while this batch's scores are waited for
                self._lookahead.start_reserved(self.number, *self.asked[0])
        return batch

    def _sample_now(self, order: BatchOrder) -> PendingBatch:
        job = self._collector.scorer.begin(self._progress, ahead=self._lookahead.max_staleness > 0)
        return self._collector.start(order, job, policy_version=self.number - 1)

    def _is_for_own_rows(self, order: BatchOrder) -> bool:
        """Whether `order` is for the step's rows as the data set has them."""
        rows = self._stream.rows_at(self._reservation.position, self._reservation.row_count)
        return order.is_same_as(self._collector.order(self.number, rows, *self.asked[0]))
