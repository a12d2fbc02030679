"""Splitting a step's groups over the ranks, and a rank's groups into batches that fit a number of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from rollout.groups import Completion, Group
from rollout.logprobs.logprob_path import LogProbPath
from sharding import Ranks
from sharding.token_budget import batch_by_budget


def split_over_ranks(path: LogProbPath, groups: Sequence[Group], ranks: Ranks, whole_groups: bool) -> list[Group]:
    """This rank's share of a step's groups, such that all ranks get about the same number of tokens.

    Args:
        path: It says how many tokens a group takes. The ranks of its `sequence_group` get the same share.
        groups: All of the step's groups, the same in every rank.
        ranks: The ranks to split them over.
        whole_groups: Whether each group has to stay in one rank. If not, a group at the boundary between two ranks
            may be split, and each gets a copy that holds some of its completions.
    """
    if whole_groups:
        return ranks.share(groups, [path.cost([group]) for group in groups], path.sequence_parallel_size)
    pairs = [(group, completion) for group in groups for completion in group.completions]
    costs = [_completion_cost(path, group, completion) for group, completion in pairs]
    own_groups = []
    for group, own_pairs in groupby(ranks.share(pairs, costs, path.sequence_parallel_size), key=itemgetter(0)):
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
        groups = [subgroup for group in groups for subgroup in split_group(path, group, budget)]
    # Similar lengths go together, which saves the padded layout most of its padding.
    longest_first = sorted(groups, key=lambda group: -group.length)
    return batch_by_budget(longest_first, limited_cost, budget)


def _completion_cost(path: LogProbPath, group: Group, completion: Completion) -> float:
    """A completion's tokens, plus its share of the prompt's."""
    sharing_prompt = len(group.completions) if path.layout == "packed" else 1
    return completion.length + len(group.prompt_ids) / sharing_prompt


def split_group(path: LogProbPath, group: Group, budget: int) -> list[Group]:
    """Copies of `group` that each hold as many of its completions as fit in `budget` tokens."""
    if len(group.prompt_ids) >= budget:  # no copy can fit, and one for each completion would be slow
        budget = len(group.prompt_ids) + budget // 4

    def cost(completions: list[Completion]) -> int:
        return path.cost([replace(group, completions=completions)])

    batches = batch_by_budget(group.completions, cost, budget)
    return [replace(group, completions=completions) for completions in batches]
