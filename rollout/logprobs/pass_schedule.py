"""The order of a rank's micro-batches, which prompts are kept across them, and the padding that lockstep needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from rollout.groups import Group, completions_of
from rollout.logprobs.group_splitting import split_group, split_into_microbatches
from rollout.logprobs.kept_prompt import KeptPrompt
from rollout.logprobs.logprob_path import LogProbPath
from rollout.logprobs.token_counts import preferred_microbatch_tokens
from sharding import Sharder

# A pass is taken to cost this share of a full micro-batch whatever its tokens, for launching and for gathering weights.
_PASS_OVERHEAD = 1 / 16


class ScheduledBatch(NamedTuple):
    """One micro-batch. `tokens` is the number that it computes, and the other fields are those of `MicroBatch`."""

    groups: list[Group]
    tokens: int
    kept_prompt: KeptPrompt | None = None
    ends_prompt: bool = False


@dataclass(frozen=True, kw_only=True)
class PassScheduler:
    """Turns this rank's groups into micro-batches. In lockstep, every rank calls it at once.

    Attributes:
        sharder: It says whether all ranks have to make the same passes in the same order.
        path: It says how many tokens a group takes.
        budget: The most tokens in a micro-batch, counting a prompt that is kept meanwhile.
        whole_groups: Whether each group has to stay in one micro-batch.
    """

    sharder: Sharder
    path: LogProbPath
    budget: int
    whole_groups: bool

    def schedule(self, groups: Sequence[Group], keep_prompts: bool) -> list[ScheduledBatch]:
        """The micro-batches in order. With `keep_prompts`, split groups keep their prompts, unless that is slower.

        It is slower for a short prompt, which costs less to repeat than a pass of its own does, and in lockstep if it
        would leave ranks waiting for longer than it saves.
        """
        repeating = self._unkept(self._batches(groups))
        if not keep_prompts or not self.path.keeps_prompts or self.whole_groups:
            return repeating
        keeping = self._keeping_prompts(groups)
        if keeping is not None and self._duration(keeping) < self._duration(repeating):
            return keeping
        return repeating

    def with_padding(self, schedule: list[ScheduledBatch]) -> list[tuple[ScheduledBatch, int]]:
        """`schedule` with empty micro-batches up to the other ranks' number, each with any rank's most sequences."""
        sizes = self._max_over_ranks([len(completions_of(batch.groups)) for batch in schedule])
        if self.sharder.lockstep and not sizes:
            sizes = [1]  # a DeepSpeed engine cannot step without a backward pass
        padding = [ScheduledBatch([], 0)] * (len(sizes) - len(schedule))
        return list(zip(schedule + padding, sizes, strict=True))

    def _keeping_prompts(self, groups: Sequence[Group]) -> list[ScheduledBatch] | None:
        """First each split group's micro-batches, and then the others. None if no rank has a prompt to keep."""
        split_groups = []
        other_groups = []
        for group in groups:
            pieces = split_group(self.path, group, self.budget)
            if (len(pieces) - 1) * (len(group.prompt_ids) - 1) > self._overhead:
                split_groups.append(pieces)
            else:
                other_groups.append(group)
        split_groups.sort(key=len, reverse=True)  # so that the ranks' groups with similar numbers of pieces meet
        piece_counts = self._max_over_ranks([len(pieces) for pieces in split_groups])
        if not piece_counts:
            return None

        other_batches = self._batches(other_groups)
        schedule = []
        for index, piece_count in enumerate(piece_counts):
            pieces = split_groups[index] if index < len(split_groups) else []
            schedule += self._around_one_prompt(pieces, piece_count, other_batches)
        return schedule + self._unkept(other_batches)

    def _around_one_prompt(
        self, pieces: list[Group], count: int, other_batches: list[list[Group]]
    ) -> list[ScheduledBatch]:
        """`count` micro-batches during which the prompt of `pieces` is kept, and the one that ends that prompt.

        If another rank has more pieces, this one fills the time with batches that it takes out of `other_batches`.
        """
        prompt_ids = pieces[0].prompt_ids if pieces else None
        kept_prompt = KeptPrompt(prompt_ids, self.sharder)
        kept_tokens = len(prompt_ids) - 1 if prompt_ids else 0

        def fits_beside_prompt(batch: list[Group]) -> bool:
            return not kept_tokens or kept_tokens + self.path.cost(batch) <= self.budget

        schedule = [ScheduledBatch([piece], self.path.cost([piece]) - kept_tokens, kept_prompt) for piece in pieces]
        for _ in range(count - len(pieces)):
            batch = _take_first(other_batches, fits_beside_prompt)
            schedule.append(ScheduledBatch(batch, self.path.cost(batch) if batch else 0, kept_prompt))
        return [*schedule, ScheduledBatch([], kept_tokens, kept_prompt, ends_prompt=True)]

    def _batches(self, groups: Sequence[Group]) -> list[list[Group]]:
        enough_tokens = preferred_microbatch_tokens(self.sharder.ranks.device.type != "cpu", self.sharder.lockstep)
        return split_into_microbatches(self.path, groups, self.budget, self.whole_groups, enough_tokens)

    def _unkept(self, batches: list[list[Group]]) -> list[ScheduledBatch]:
        return [ScheduledBatch(batch, self.path.cost(batch)) for batch in batches]

    def _duration(self, schedule: list[ScheduledBatch]) -> float:
        """In tokens. In lockstep, each micro-batch takes as long as it does in the slowest rank."""
        longest = self._max_over_ranks([batch.tokens for batch in schedule])
        return sum(tokens + self._overhead for tokens in longest)

    @property
    def _overhead(self) -> float:
        return _PASS_OVERHEAD * self.budget

    def _max_over_ranks(self, values: list[int]) -> list[int]:
        """In lockstep, the largest value at each index of any rank's list. Otherwise the other ranks do not matter."""
        if not self.sharder.lockstep:
            return values
        return [max(of_ranks) for of_ranks in zip_longest(*self.sharder.ranks.gather(values), fillvalue=0)]


def _take_first(batches: list[list[Group]], is_wanted: Callable[[list[Group]], bool]) -> list[Group]:
    """Remove the first wanted batch from `batches`, and return it. If there is none, return an empty batch."""
    for index, batch in enumerate(batches):
        if is_wanted(batch):
            return batches.pop(index)
    return []
