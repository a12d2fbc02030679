"""The `Step` that the trainer and the evaluator hand to an algorithm."""

from __future__ import annotations

import math
from collections import Counter

from algos.base.step import Step
from algos.data.row_stream import RowStream
from algos.trainer.collector import Collector
from algos.trainer.learner import Learner, in_chunks
from algos.trainer.sample_metrics import describe_samples
from rewards import TrainingProgress
from rollout import Group, Sampling, completions_of


class StepContext(Step):
    """Connects an algorithm's calls to the Collector and the Learner.

    Args:
        number: The step, or 0 for an evaluation.
        stream: Where its rows come from.
        row_count: How many it starts with.
        collector: What samples and scores.
        learner: What computes the loss.
        progress: What rewards get as `trainer_state`.
        chunk_rows: The most rows that are sampled, scored or measured at a time. None is all of them.
    """

    def __init__(
        self,
        number: int,
        stream: RowStream,
        row_count: int,
        collector: Collector,
        learner: Learner,
        progress: TrainingProgress,
        chunk_rows: int | None = None,
    ) -> None:
        self.number = number
        self.rows = stream.take(row_count)
        self.metrics = {}
        self.reward_metrics = {}
        self.sampled_finite = True
        self.asked = []
        self._stream = stream
        self._collector = collector
        self._learner = learner
        self._progress = progress
        self._chunk_rows = chunk_rows
        self._scored: Counter[str] = Counter()  # the completions behind each of `reward_metrics`

    def more_rows(self, count: int) -> list[Group]:
        return self._stream.take(count)

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        self.asked.append((sampling, count, greedy))
        groups = []
        for chunk in in_chunks(rows, self._chunk_rows):
            sampled = self._collector.generate(self.number, chunk, sampling, count, greedy)
            logged = self._collector.score(sampled, self._progress)
            self._add_reward_metrics(logged, len(completions_of(sampled)))
            groups += sampled

        if not all(math.isfinite(sum(completion.sampling_logps)) for completion in completions_of(groups)):
            self.sampled_finite = False
        for group in groups:
            group.greedy = group.completions.pop() if greedy else None
        return groups

    def measure(self, groups: list[Group]) -> dict[str, float]:
        return self._learner.run(groups, self._chunk_rows)

    def describe(self, groups: list[Group]) -> dict[str, float]:
        return describe_samples(groups)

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
