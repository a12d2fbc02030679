"""Dealing groups out to the ranks as micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor

from rollout import Completion, Group
from rollout.logprobs.path import LogProbPath
from sharding import Sharder
from sharding.launch.transfers import download, upload

ENOUGH_ON_A_CPU = 512  # tokens. More take memory, and multiply hardly faster


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


def move_scores_to_host(completions: Sequence[Completion], others: Sequence[Tensor] = ()) -> list[Tensor]:
    """A step leaves its per-token values on the device. This fetches them, and `others`, with one wait."""
    fields = [
        (completion, name)
        for completion in completions
        for name in ("old_logps", "ref_logps", "gap")
        if getattr(completion, name) is not None and not getattr(completion, name).is_cpu
    ]
    values = [getattr(completion, name) for completion, name in fields]
    joined, *fetched = download([torch.cat(values) if values else torch.empty(0), *others])
    for (completion, name), on_host in zip(fields, joined.split([len(x) for x in values]), strict=True):
        setattr(completion, name, on_host)
    return fetched


@dataclass(frozen=True)
class Round:
    """This rank's micro-batch. In lockstep it is empty if only other ranks have one."""

    groups: list[Group]
    sequences: int  # the most in a micro-batch that this rank has to keep in step with
    device: torch.device

    @property
    def completions(self) -> list[Completion]:
        return completions_of(self.groups)

    def by_completion(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split([len(completion.ids) for completion in self.completions]) if self.groups else ()

    def joined(self, rows: Sequence[Tensor]) -> Tensor:
        """[completion tokens] on the device, from each completion's values, wherever they are."""
        if all(row.is_cpu for row in rows):
            return upload(torch.cat(list(rows)), self.device)
        return torch.cat([upload(row, self.device) for row in rows])

    def padded(self, values: Tensor) -> Tensor:
        """From [completion tokens] to [completions, tokens], with zeros after each completion's end."""
        places, shape = self._padding
        return values.new_zeros(shape.numel()).index_copy(0, places, values).view(shape)

    @cached_property
    def _padding(self) -> tuple[Tensor, torch.Size]:
        width = max(len(completion.ids) for completion in self.completions)
        places = [row * width + torch.arange(len(c.ids)) for row, c in enumerate(self.completions)]
        return upload(torch.cat(places), self.device), torch.Size([len(places), width])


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
    return [Round(own[index] if index < len(own) else [], size, ranks.device) for index, size in enumerate(sizes)]
