"""A batch between the call that starts it and the step that takes it."""

from __future__ import annotations

import pickle
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, replace

from algos.outputs.checkpoints.trainer_state import SavedBatch, SavedRow
from rewards import ScoringJob
from rollout import Group, Request, Sampling, completions_of
from sharding import Ranks


@dataclass(frozen=True)
class BatchOrder:
    """What is to be sampled: for each of `rows` one of `requests`, all with the same `sampling`."""

    rows: list[Group]
    requests: list[Request]
    sampling: Sampling

    def is_same_as(self, other: BatchOrder) -> bool:
        """Whether both give the same samples and scores. The rewards and the environment read a row's columns too."""
        if (self.requests, self.sampling) != (other.requests, other.sampling):
            return False
        return all(map(_has_same_contents, self.rows, other.rows))


def _has_same_contents(row: Group, other: Group) -> bool:
    """Columns are compared as pickles, since `==` is no use for a NaN or an array."""
    if (row.prompt, row.chat) != (other.prompt, other.chat):
        return False
    try:
        return pickle.dumps(row.columns) == pickle.dumps(other.columns)
    except (pickle.PicklingError, AttributeError, TypeError):  # the algorithm has added it, as rows are stored pickled
        return False


@dataclass(frozen=True)
class PendingBatch:
    """This rank's share of a batch that is being sampled or scored.

    Attributes:
        order: The whole batch.
        own_groups: This rank's groups, by their rows' indices. They are complete once `sampled` is done.
        job: Their scoring.
        sampled: The end of their sampling, with any error.
    """

    order: BatchOrder
    own_groups: dict[int, Group]
    job: ScoringJob
    sampled: Future[None]

    def copy_of_own_groups(self) -> dict[int, Group]:
        """A step changes its completions. If it then fails, the checkpoint has to hold them as they were."""
        return {
            index: replace(group, completions=[completion.copy() for completion in group.completions])
            for index, group in self.own_groups.items()
        }

    def saved(self, position: int, ranks: Ranks) -> SavedBatch | None:
        """Wait for the batch, whose rows start at `position`, and return it for a checkpoint. Every rank calls this.

        It is None if a resume has to sample it again: if that has failed, or most of its episodes have.
        """
        if ranks.any(self.sampled.exception() is not None):
            return None
        most_failures = sum(len(request.seeds) for request in self.order.requests) // 2  # as the step allows
        completions = completions_of(list(self.own_groups.values()))
        if sum(ranks.gather(sum(completion.failed for completion in completions))) > most_failures:
            return None

        self.job.wait()
        failures = sum(map(Counter, ranks.gather(self.job.failures())), Counter[str]())
        scores = self.job.stored(failed_rewards=[name for name, count in failures.items() if count > most_failures])
        if ranks.any(scores is None):
            return None
        rows = {index: SavedRow(self.own_groups[index], of_row) for index, of_row in (scores or {}).items()}
        return SavedBatch(position, self.order.requests, self.order.sampling, rows)
