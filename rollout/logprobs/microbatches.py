"""Splitting a step's groups over the ranks, and each rank's share into micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, zip_longest
from operator import itemgetter

import torch
from torch import Tensor

from rollout.groups import Completion, Group, completions_of
from rollout.logprobs.logits_request import DeferredLogits, LogitsRequest
from rollout.logprobs.logprob_path import LogProbPath, TokenScores
from rollout.logprobs.token_counts import preferred_microbatch_tokens
from rollout.options import RolloutOptions
from rollout.token_exchange import fetch_tokens
from sharding import PreparedModel, Ranks, Sharder, upload
from sharding.token_budget import batch_by_budget


@dataclass(frozen=True)
class MicroBatch:
    """The groups of one forward and backward pass in this rank. `make_microbatches` builds them.

    Under FSDP2 and ZeRO every rank has to make the same number of passes, so a micro-batch may have no groups. It
    still has to be scored, and a loss made from its (empty) log-probs has to go to `Sharder.backward`.

    Attributes:
        groups: Whole groups, or copies that hold some of a group's completions. The completions are not copied.
        max_sequences: The most sequences that any rank has in this micro-batch.
        path: How its log-probs are computed.
        device: Where its tensors are.
    """

    groups: list[Group]
    max_sequences: int
    path: LogProbPath
    device: torch.device

    @property
    def completions(self) -> list[Completion]:
        """Those of all its groups, in the order of the scores."""
        return completions_of(self.groups)

    def score(
        self,
        model: PreparedModel,
        temperature: float = 1.0,
        router_loss: bool = False,
        details: bool = True,
        request: LogitsRequest | None = None,
    ) -> TokenScores:
        """The log-probs of the completions' tokens, as one flat tensor.

        Args:
            model: The policy, or a reference of the same architecture.
            temperature: The logits are divided by it.
            router_loss: Whether to compute a mixture of experts' load-balancing loss too.
            details: With False, only `logps` is computed.
            request: What else to compute from the logits.
        """
        return self.path(model, self.groups, temperature, router_loss, self.max_sequences, details, request)

    def deferred_logits(self, model: PreparedModel) -> DeferredLogits:
        """The logits of a frozen `model` for the completions' tokens, for a `LogitsRequest`."""
        return self.path.deferred_logits(model, self.groups, self.max_sequences)

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Cut `values` of [completion tokens] into one tensor for each completion."""
        if not self.groups:
            return ()
        return values.split([completion.length for completion in self.completions])

    def concatenate(self, rows: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`. The result is on the device, wherever `rows` are."""
        if all(row.is_cpu for row in rows):
            return upload(torch.cat(list(rows)), self.device)
        return torch.cat([upload(row, self.device) for row in rows])

    def pad(self, values: Tensor) -> Tensor:
        """Turn `values` of [completion tokens] into [completions, tokens], with zeros after each completion's end."""
        indices, shape = self._padded_layout
        return values.new_zeros(shape.numel()).index_copy(0, indices, values).view(shape)

    @cached_property
    def _padded_layout(self) -> tuple[Tensor, torch.Size]:
        """Each token's index in the flattened padded tensor, and that tensor's shape."""
        lengths = [completion.length for completion in self.completions]
        width = max(lengths)
        indices = torch.cat([row * width + torch.arange(length) for row, length in enumerate(lengths)])
        return upload(indices, self.device), torch.Size([len(lengths), width])


def make_microbatches(
    groups: Sequence[Group],
    sharder: Sharder,
    path: LogProbPath,
    max_tokens: int = RolloutOptions.max_tokens_per_microbatch,
    whole_groups: bool = False,
) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank calls it at once.

    The same groups are always split in the same way, so a rank can keep what it has computed for a completion. If
    `share_samples` has left a sample's tokens in another rank, they are fetched here by the rank that trains on it.

    Args:
        groups: All of the step's groups, the same in every rank.
        sharder: It says whether all ranks need the same number of micro-batches.
        path: It says how many tokens a group takes.
        max_tokens: The most tokens in a micro-batch, unless one sequence or one whole group has more.
        whole_groups: Keep each group in one micro-batch, for a loss that relates its completions.
    """
    ranks = sharder.ranks
    if ranks.size > 1:
        _require_same_groups(groups, ranks)
    enough_tokens = preferred_microbatch_tokens(ranks.device.type != "cpu", sharder.lockstep)
    own_groups = split_over_ranks(path, groups, ranks, whole_groups)
    fetch_tokens(completions_of(groups), completions_of(own_groups), ranks)
    batches = split_into_microbatches(path, own_groups, max_tokens, whole_groups, enough_tokens)

    sizes = [len(completions_of(batch)) for batch in batches]
    if sharder.lockstep:
        sizes = [max(of_ranks) for of_ranks in zip_longest(*ranks.gather(sizes), fillvalue=0)]
        sizes = sizes or [1]  # a DeepSpeed engine cannot step without a backward pass
    batches += [[] for _ in range(len(sizes) - len(batches))]
    return [MicroBatch(batch, size, path, ranks.device) for batch, size in zip(batches, sizes, strict=True)]


def _require_same_groups(groups: Sequence[Group], ranks: Ranks) -> None:
    described = [
        (group.prompt_ids, [(c.ids_hash, c.advantage, c.token_advantages) for c in group.completions])
        for group in groups
    ]
    ranks.require_same(
        described,
        "groups to train on",
        "Every rank runs the algorithm's `collect`, so any random choice in it needs a seed, such as `step.number`.",
    )


def split_over_ranks(path: LogProbPath, groups: Sequence[Group], ranks: Ranks, whole_groups: bool) -> list[Group]:
    """This rank's share of a step's groups, such that all ranks get about the same number of tokens.

    Args:
        path: It says how many tokens a group takes.
        groups: All of the step's groups, the same in every rank.
        ranks: The ranks to split them over.
        whole_groups: Whether each group has to stay in one rank. If not, a group at the boundary between two ranks
            may be split, and each gets a copy that holds some of its completions.
    """
    if whole_groups:
        return ranks.share(groups, [path.cost([group]) for group in groups])
    pairs = [(group, completion) for group in groups for completion in group.completions]
    costs = [_completion_cost(path, group, completion) for group, completion in pairs]
    own_groups = []
    for group, own_pairs in groupby(ranks.share(pairs, costs), key=itemgetter(0)):
        own_groups.append(replace(group, completions=[completion for _, completion in own_pairs]))
    return own_groups


def split_into_microbatches(
    path: LogProbPath, groups: Sequence[Group], budget: int, whole_groups: bool, enough: int | None = None
) -> list[list[Group]]:
    """Split groups into micro-batches, so that each completion is in exactly one.

    Args:
        path: It says how many tokens a group takes.
        groups: This rank's groups.
        budget: The most tokens in a micro-batch. It is exceeded only by a sequence that is longer, by a group that
            may not be split, and by completions that share a prompt which alone fills it.
        whole_groups: Whether each group has to stay in one micro-batch.
        enough: A lower, soft limit. A micro-batch grows past it only if a shared prefix saves a fifth of its work.
    """

    def limited_cost(batch: list[Group]) -> int:
        cost = path.cost(batch)
        if enough and cost > enough:
            separate_cost = sum(path.cost([group]) for group in batch)
            if cost > 0.8 * separate_cost:
                return budget + 1  # so that the batch is rejected
        return cost

    if not whole_groups:
        groups = [subgroup for group in groups for subgroup in _split_group(path, group, budget)]
    # Similar lengths go together, which saves the padded layout most of its padding.
    longest_first = sorted(groups, key=lambda group: -group.length)
    return batch_by_budget(longest_first, limited_cost, budget)


def _completion_cost(path: LogProbPath, group: Group, completion: Completion) -> float:
    """A completion's tokens, plus its share of the prompt's."""
    sharing_prompt = len(group.completions) if path.layout == "packed" else 1
    return completion.length + len(group.prompt_ids) / sharing_prompt


def _split_group(path: LogProbPath, group: Group, budget: int) -> list[Group]:
    """Copies of `group` that each hold as many of its completions as fit in `budget` tokens."""
    if len(group.prompt_ids) >= budget:  # no copy can fit, and each would compute the long prompt again
        budget = len(group.prompt_ids) + budget // 4

    def cost(completions: list[Completion]) -> int:
        return path.cost([replace(group, completions=completions)])

    batches = batch_by_budget(group.completions, cost, budget)
    return [replace(group, completions=completions) for completions in batches]
