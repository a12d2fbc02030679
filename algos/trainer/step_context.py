"""The `Step` that the trainer and the evaluator hand to an algorithm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from algos.base.batch import Batch
from algos.base.step import Step
from algos.data.row_stream import RowStream
from algos.trainer.collector import Collector
from algos.trainer.learner import Learner, in_chunks
from algos.trainer.pending_batch import BatchOrder, PendingBatch
from algos.trainer.sample_metrics import describe_samples
from rewards import Score, TrainingProgress
from rollout import Group, Sampling, completions_of


@dataclass(frozen=True)
class EvaluationSizes:
    """How an evaluation's work is divided.

    Attributes:
        chunk_rows: The most rows that are sampled or measured at a time.
        scored_completions: The most completions that are scored at a time, unless one row has more.
    """

    chunk_rows: int
    scored_completions: int


class StepContext(Step):
    """Connects an algorithm's calls to the Collector and the Learner.

    Args:
        number: The step, or 0 for an evaluation.
        stream: Where its rows come from.
        row_count: How many it starts with.
        collector: What samples and scores.
        learner: What computes the loss.
        progress: What rewards get as `trainer_state`.
        evaluation: The sizes of an evaluation's chunks. None for a training step, which does all its rows at once.

    Attributes:
        sampled_rows: The rows that have been given to the rewards so far.
        unscored_rows: Those of them with a completion that has no reward, or for which a reward has failed.
    """

    def __init__(
        self,
        number: int,
        stream: RowStream,
        row_count: int,
        collector: Collector,
        learner: Learner,
        progress: TrainingProgress,
        evaluation: EvaluationSizes | None = None,
    ) -> None:
        self.number = number
        self.rows = stream.take(row_count)
        self.metrics = {}
        self.reward_metrics = {}
        self.reward_weights = dict(collector.scorer.weights)
        self.sampled_finite = True
        self.asked = []
        self.sampled_rows = 0
        self.unscored_rows = 0
        self._stream = stream
        self._collector = collector
        self._learner = learner
        self._progress = progress
        self._evaluation = evaluation
        self._chunk_rows = evaluation.chunk_rows if evaluation else None
        self._with_tokens = True  # whether every rank gets the tokens of all samples
        self._largest_batch = 0  # in completions
        self._scored: Counter[str] = Counter()  # the completions behind each of `reward_metrics`

    def more_rows(self, count: int) -> list[Group]:
        return self._stream.take(count)

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        self.asked.append((sampling, count, greedy))
        groups = []
        for chunk in in_chunks(rows, self._chunk_rows):
            batch = self._start(self._collector.order(self.number, chunk, sampling, count, greedy))
            groups += self._finish(batch, chunk, count + 1 if greedy else count)

        if not all(completion.has_finite_logps for completion in completions_of(groups)):
            self.sampled_finite = False
        for group in groups:
            group.greedy = group.completions.pop() if greedy else None
        return groups

    def forward(self, groups: Sequence[Group]) -> Batch:
        self._collector.rollout.sleep()
        return self._learner.forward(groups, self._chunk_rows)

    def measure(self, groups: list[Group]) -> dict[str, float]:
        self._collector.rollout.sleep()
        return self._learner.run(groups, self._chunk_rows)

    def describe(self, groups: list[Group]) -> dict[str, float]:
        return describe_samples(groups)

    def _start(self, order: BatchOrder) -> PendingBatch:
        max_rows = None
        if self._evaluation and order.requests:
            max_rows = max(1, self._evaluation.scored_completions // max(1, len(order.requests[0].seeds)))
        job = self._collector.scorer.begin(self._progress, ahead=False, max_rows=max_rows)
        return self._collector.start(order, job, policy_version=None)

    def _finish(self, batch: PendingBatch, rows: Sequence[Group], group_size: int) -> list[Group]:
        completions = len(rows) * group_size
        if self._evaluation:
            # No update depends on these scores, so failures are counted, unless the reward does not work at all.
            max_failures = completions if self.sampled_rows else max(0, completions - 1)
        else:
            # A later round may hold just one row, which is then not most of the step.
            self._largest_batch = max(self._largest_batch, completions)
            max_failures = self._largest_batch // 2

        groups, scores = self._collector.finish(batch, rows, max_failures, self._with_tokens)
        self._add_reward_metrics(scores.metrics, completions)
        self.sampled_rows += len(groups)
        self.unscored_rows += sum(any(map(_is_incomplete, of_row)) for of_row in scores.by_row)
        return groups

    def _add_reward_metrics(self, logged: dict[str, float], completions: int) -> None:
        """A step may score several times. Failures add up, and other metrics are means over all completions."""
        for name, value in logged.items():
            so_far = self.reward_metrics.get(name, 0.0)
            self._scored[name] += completions
            if name.endswith("/failures"):
                self.reward_metrics[name] = so_far + value
            else:
                share = completions / max(1, self._scored[name])
                self.reward_metrics[name] = (1 - share) * so_far + share * value


def _is_incomplete(score: Score) -> bool:
    return score.reward is None or bool(score.failed)
