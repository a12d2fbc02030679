"""What an algorithm is handed in each step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from algos.loop.data import Data, RowStream
from algos.loop.learner import Learner
from algos.loop.metrics import describe_samples
from rewards import Scorer
from rewards.scorer import Attempts
from rollout import Completion, Group, Rollout
from rollout.base import Request, Sampling, sample_seed


@dataclass(frozen=True)
class Stack:
    """The parts that every algorithm runs on."""

    data: Data
    learner: Learner
    rollout: Callable[[], Rollout]  # made on first use, so that an algorithm that never samples starts none
    scorer: Scorer
    seed: int


class Step:
    """The whole step, whatever the number of ranks: an algorithm never sees only a share of it."""

    def __init__(self, stack: Stack, number: int, stream: RowStream, rows: int) -> None:
        self.number = number  # 0 in every evaluation, so that each draws the same random numbers
        self.rows = stream.take(rows)
        self.metrics: dict[str, float] = {}  # for the algorithm to add to
        self.sampled_finite = True
        self._stack = stack
        self._stream = stream

    def more_rows(self, count: int) -> list[Group]:
        """The data's next rows, which later steps then pass over."""
        return self._stream.take(count)

    def sample(self, rows: list[Group], sampling: Sampling, count: int, greedy: bool = False) -> list[Group]:
        """Each row with `count` scored samples, and with a scored greedy completion if asked."""
        ranks = self._stack.learner.sharder.ranks
        room = self._stack.learner.algorithm.max_completion_length * (count + greedy)
        share = ranks.share(rows, [len(row.prompt_ids) + room for row in rows])
        results = self._stack.rollout().generate([self._request(row, count, greedy) for row in share], sampling)
        scored = chain.from_iterable(ranks.together(lambda: self._scored(share, results)))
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

    def _request(self, row: Group, count: int, greedy: bool) -> Request:
        stack = self._stack
        seeds: list[int | None] = [sample_seed(stack.seed, self.number, row.position, i) for i in range(count)]
        room = min(stack.learner.algorithm.max_completion_length, stack.data.context - len(row.prompt_ids))
        return Request(row.prompt_ids, [*seeds, None] if greedy else seeds, room)

    def _scored(self, rows: Sequence[Group], results: list[list[Completion]]) -> list[list[Completion]]:
        batch = []
        for row, completions in zip(rows, results, strict=True):
            for completion in completions:
                completion.text = self._stack.data.encoder.decode(completion.ids[: -1 if completion.finished else None])
            batch.append(Attempts(row.prompt, row.columns, [c.text for c in completions], [c.ids for c in completions]))
        for completions, scores in zip(results, self._stack.scorer.score(batch), strict=True):
            for completion, score in zip(completions, scores, strict=True):
                completion.reward, completion.scores = score.reward, score.by_function
        return results
