"""What an algorithm is handed in each step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from algos.loop.data import Data, RowStream
from algos.loop.learner import Learner
from algos.loop.metrics import describe_samples
from rewards import Scorer
from rewards.attempts import Attempts, Progress
from rollout import Group
from rollout.base import Request, Sampling, sample_seed
from rollout.sampler import Sampler


@dataclass(frozen=True)
class Stack:
    """The parts that every algorithm runs on."""

    data: Data
    learner: Learner
    sampler: Sampler
    scorer: Scorer
    seed: int

    def requests(self, number: int, rows: Sequence[Group], count: int, greedy: bool) -> list[Request]:
        """For step `number`."""
        limit = self.learner.algorithm.max_completion_length
        return [
            Request(
                row.prompt_ids,
                [*(sample_seed(self.seed, number, row.position, i) for i in range(count)), *[None] * greedy],
                min(limit, self.data.context - len(row.prompt_ids)),
            )
            for row in rows
        ]

    def complete(self, number: int, rows: list[Group], sampling: Sampling, count: int, greedy: bool) -> list[Group]:
        """The rows with their samples, which have a text and no score."""
        with self.sampler.ranks.clock.phase("sampling"):
            results = self.sampler.generate(self.requests(number, rows, count, greedy), sampling)
            for row, completions in zip(rows, results, strict=True):
                for c in completions:
                    c.text = self.data.encoder.decode(c.ids[: -1 if c.finished else None], row.prompt_ids)
        return [replace(row, completions=completions) for row, completions in zip(rows, results, strict=True)]


class Step:
    """The whole step, whatever the number of ranks: an algorithm never sees only a share of it."""

    def __init__(self, stack: Stack, number: int, stream: RowStream, rows: int, progress: Progress) -> None:
        self.number = number  # 0 in every evaluation, so that each draws the same random numbers
        self.rows = stream.take(rows)
        self.metrics: dict[str, float] = {}  # for the algorithm to add to
        self.reward_metrics: dict[str, float] = {}
        self.sampled_finite = True
        self.asked: list[tuple[Sampling, int, bool]] = []  # how the algorithm has sampled
        self._stack = stack
        self._stream = stream
        self._progress = progress

    def more_rows(self, count: int) -> list[Group]:
        """The data's next rows, which later steps then pass over."""
        return self._stream.take(count)

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        """Each row with `count` scored samples, and with a scored greedy completion if asked."""
        self.asked.append((sampling, count, greedy))
        groups = self._stack.complete(self.number, rows, sampling, count, greedy)
        with self._stack.sampler.ranks.clock.phase("rewards"):
            self._score(groups)
        for group in groups:
            self.sampled_finite &= all(math.isfinite(sum(c.sampling_logps)) for c in group.completions)
            group.greedy = group.completions.pop() if greedy else None
        return groups

    def measure(self, groups: list[Group]) -> dict[str, float]:
        """The loss and its metrics, for evaluation."""
        return self._stack.learner.run(groups)

    def describe(self, groups: list[Group]) -> dict[str, float]:
        """The rewards and lengths of sampled groups, as metrics."""
        return describe_samples(groups)

    def _score(self, groups: list[Group]) -> None:
        batch = []
        for group in groups:
            texts, ids = [c.text for c in group.completions], [c.ids for c in group.completions]
            batch.append(Attempts(group.prompt, group.columns, texts, ids, group.where))
        scores = self._stack.scorer.score(batch, self._progress)
        for group, own in zip(groups, scores.by_row, strict=True):
            for c, score in zip(group.completions, own, strict=True):
                c.reward, c.scores, c.extras = score.reward, score.by_function, score.extras
        for name, value in scores.metrics.items():  # a step may sample more than once
            self.reward_metrics[name] = value + self.reward_metrics.get(name, 0) * name.endswith("/failures")
