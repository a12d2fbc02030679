"""What an algorithm is handed in each step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from algos.loop.data import Data, RowStream
from algos.loop.learner import Learner
from algos.loop.metrics import describe_samples
from rewards import Scorer
from rewards.scorer import Attempts
from rollout import Completion, Group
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


class Step:
    """The whole step, whatever the number of ranks: an algorithm never sees only a share of it."""

    def __init__(self, stack: Stack, number: int, stream: RowStream, rows: int) -> None:
        self.number = number  # 0 in every evaluation, so that each draws the same random numbers
        self.rows = stream.take(rows)
        self.metrics: dict[str, float] = {}  # for the algorithm to add to
        self.sampled_finite = True
        self.asked: list[tuple[Sampling, int, bool]] = []  # how the algorithm has sampled
        self._stack = stack
        self._stream = stream

    def more_rows(self, count: int) -> list[Group]:
        """The data's next rows, which later steps then pass over."""
        return self._stream.take(count)

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        """Each row with `count` scored samples, and with a scored greedy completion if asked."""
        ranks = self._stack.learner.sharder.ranks
        self.asked.append((sampling, count, greedy))
        requests = self._stack.requests(self.number, rows, count, greedy)
        results = self._stack.sampler.generate(requests, sampling)
        share = ranks.share(list(zip(rows, results, strict=True)), [request.cost for request in requests])
        scored = chain.from_iterable(ranks.together(lambda: self._scored(share)))
        groups = [replace(row, completions=completions) for row, completions in zip(rows, scored, strict=True)]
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

    def _scored(self, share: list[tuple[Group, list[Completion]]]) -> list[list[Completion]]:
        batch, results = [], [completions for _, completions in share]
        for row, completions in share:
            for completion in completions:
                completion.text = self._stack.data.encoder.decode(completion.ids[: -1 if completion.finished else None])
            batch.append(Attempts(row.prompt, row.columns, [c.text for c in completions], [c.ids for c in completions]))
        for completions, scores in zip(results, self._stack.scorer.score(batch), strict=True):
            for completion, score in zip(completions, scores, strict=True):
                completion.reward, completion.scores = score.reward, score.by_function
        return results
