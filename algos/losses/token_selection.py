"""Which tokens a policy-gradient loss trains on, and the entropy bonus over them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from algos.base.batch import Batch
from algos.losses.policy_flags import PolicyLossFlags
from rollout import Group, common_prefix_length

if TYPE_CHECKING:
    from torch import Tensor

_HIGH_ENTROPY = "high_entropy"
_SELECTED_COUNT = "top_entropy/tokens"


def select_high_entropy_tokens(groups: Sequence[Group], whole_step: Batch, share: float) -> dict[str, float]:
    """Mark the step's tokens of the highest entropy, and return the statistics that `entropy_bonus` needs.

    The marks are stored with the completions, so the update's own rounding cannot move a token across the threshold.

    Args:
        groups: All of the step's groups.
        whole_step: What the `forward` of `Algorithm.step_statistics` returns for them.
        share: The share of tokens to keep. All that tie with the last one are kept too.
    """
    entropy = _equal_after_equal_text(groups, whole_step)
    candidates = entropy[whole_step.mask]
    threshold = 0.0
    if len(candidates):
        position = round((1 - share) * (len(candidates) - 1), 6)  # so that 44.00000000000001 is 44
        threshold = float(candidates.kthvalue(math.ceil(position) + 1).values)
    selected = whole_step.mask & (entropy >= threshold)
    whole_step.store(_HIGH_ENTROPY, selected)
    return {"top_entropy/threshold": threshold, _SELECTED_COUNT: int(selected.sum())}


def selected_tokens(batch: Batch, flags: PolicyLossFlags) -> Tensor:
    """[completions, tokens] of bool. The tokens of `batch` that the entropy and off-policy masks of `flags` leave."""
    selected = batch.mask
    if flags.top_entropy_quantile < 1:
        selected = batch.stored(_HIGH_ENTROPY).bool()
    if flags.off_policy_mask_threshold is not None:
        drift = batch.old_logps - batch.logps.detach()
        if batch.sampler_gap is not None:
            drift = drift - batch.sampler_gap
        kl_from_sampler = drift.sum(-1, keepdim=True) / batch.lengths  # [completions, 1]
        selected = selected & ((batch.advantages >= 0) | (kl_from_sampler <= flags.off_policy_mask_threshold))
    return selected


def entropy_bonus(batch: Batch, flags: PolicyLossFlags) -> Tensor:
    """The share that `batch` has of the step's mean entropy, over the tokens that `flags` select by entropy."""
    if flags.top_entropy_quantile == 1:
        return batch.token_mean(batch.entropy)
    return (batch.entropy * batch.stored(_HIGH_ENTROPY)).sum() / max(1, batch.statistics[_SELECTED_COUNT])


def _equal_after_equal_text(groups: Sequence[Group], whole_step: Batch) -> Tensor:
    """The entropies, with one value for all tokens that follow the same text, such as a group's first tokens.

    As computed, those differ by rounding, which would then decide which of them are above the threshold.
    """
    entropy = whole_step.entropy.clone()  # [completions, tokens]
    texts = [(group.prompt_ids, completion.ids) for group in groups for completion in group.completions]
    has_tokens = whole_step.mask.any(-1).tolist()
    # In sorted order, a text's longest common start with any earlier one is that with the one just before it.
    rows = sorted((row for row in range(len(texts)) if has_tokens[row]), key=texts.__getitem__)
    for before, row in pairwise(rows):
        prompt, ids = texts[row]
        prompt_before, ids_before = texts[before]
        if prompt == prompt_before:
            same = slice(_tokens_after_equal_text(ids, ids_before))
            entropy[row, same] = entropy[before, same].where(whole_step.mask[before, same], entropy[row, same])
    return entropy


def _tokens_after_equal_text(first: Sequence[int], second: Sequence[int]) -> int:
    """The common start, and the first token that differs."""
    return min(common_prefix_length(first, second) + 1, len(first), len(second))
