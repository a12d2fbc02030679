"""Dealing groups out to the ranks as micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from torch import Tensor

from rollout import Completion, Group
from rollout.logprobs.path import LogProbPath
from sharding import Sharder

ENOUGH_ON_A_CPU = 512  # tokens. More take memory, and multiply hardly faster


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


@dataclass(frozen=True)
class Round:
    """This rank's micro-batch. In lockstep it is empty if only other ranks have one."""

    groups: list[Group]
    sequences: int  # the most in a micro-batch that this rank has to keep in step with

    @property
    def completions(self) -> list[Completion]:
        return completions_of(self.groups)

    def by_completion(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split([len(completion.ids) for completion in self.completions]) if self.groups else ()


def deal(groups: Sequence[Group], sharder: Sharder, path: LogProbPath, budget: int, whole_groups: bool) -> list[Round]:
    """This rank's rounds. The same groups are always dealt in the same way, so a rank can keep what it has computed."""
    ranks = sharder.ranks
    ranks.require_same(
        [(group.prompt_ids, [(c.ids, c.advantage) for c in group.completions]) for group in groups],
        "groups to train on",
        "Every rank runs the algorithm's `collect`, so any random choice in it needs a seed, such as `step.number`.",
    )
    enough = ENOUGH_ON_A_CPU if ranks.device.type == "cpu" and not sharder.lockstep else None
    own = path.microbatches(path.share(groups, ranks, whole_groups), budget, whole_groups, enough)
    sizes = [len(completions_of(part)) for part in own]
    if sharder.lockstep:  # one round even with nothing to learn from, as an engine cannot step without a backward pass
        sizes = [max(column) for column in zip_longest(*ranks.gather(sizes), fillvalue=0)] or [1]
    return [Round(own[index] if index < len(own) else [], size) for index, size in enumerate(sizes)]
