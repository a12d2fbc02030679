"""A batch seen as pairs of a chosen and a rejected answer: the sums that the losses on pairs are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from algos.base.batch import Batch
from algos.losses.logistic import neg_log_sigmoid
from algos.losses.preference_flags import PreferenceLossFlags
from rollout import Completion, Group

if TYPE_CHECKING:
    from torch import Tensor

_IS_PROMPT = "is_prompt"
_LOG_SUM_SQUARED_PROBS = "log_sum_squared_probs"
_LARGEST_EXPONENT = 80.0  # float32 overflows at 88.7


@dataclass(frozen=True)
class Pairs:
    """What a function of `PREFERENCE_LOSSES` is given, with the flags. It returns each pair's loss, as [pairs].

    In a tensor of [pairs, 2], column 0 is the chosen answer and column 1 the rejected one. Each is computed when it is
    first read.

    Attributes:
        batch: Whole groups, each of a chosen and then a rejected completion.
        flags: Their `ld_alpha` and f-divergence apply to the sums.
    """

    batch: Batch
    flags: PreferenceLossFlags

    @cached_property
    def answer_mask(self) -> Tensor:
        """[completions, tokens] of bool. The batch's mask, less any prompt that `with_prompt_in_answers` has added."""
        if "orpo" not in self.flags.loss_type:
            return self.batch.mask
        return self.batch.mask & ~self.batch.stored(_IS_PROMPT).bool()

    @cached_property
    def lengths(self) -> Tensor:
        """[pairs, 2]. The tokens in each answer, and at least 1."""
        return self.answer_mask.sum(-1).clamp(min=1).view(-1, 2)

    @cached_property
    def logps(self) -> Tensor:
        """[pairs, 2]. The policy's log-prob of each answer."""
        return self._discounted_sum(self.batch.logps)

    @cached_property
    def mean_logps(self) -> Tensor:
        """[pairs, 2]. `logps` for each token."""
        return self.logps / self.lengths

    @cached_property
    def ref_logps(self) -> Tensor:
        """[pairs, 2]. The reference's log-prob of each answer."""
        return self._discounted_sum(self.batch.ref_logps)

    @cached_property
    def log_ratios(self) -> Tensor:
        """[pairs, 2]. `logps` minus `ref_logps`."""
        return self._discounted_sum(self.batch.logps - self.batch.ref_logps)  # which rounds less than two large sums

    @cached_property
    def rewards(self) -> Tensor:
        """[pairs, 2]. The implicit rewards: beta times `log_ratios`."""
        return self.flags.beta * self.log_ratios

    @cached_property
    def scores(self) -> Tensor:
        """[pairs, 2]. The f-divergence's derivative at each answer's ratio. For the reverse KL it is `log_ratios`."""
        kind = self.flags.f_divergence_type
        if kind == "js_divergence":
            return math.log(2) - neg_log_sigmoid(self.log_ratios)
        # The two KLs are the alpha-divergence's limits.
        alpha = {"reverse_kl": 1.0, "forward_kl": 0.0}.get(kind, self.flags.f_alpha_divergence_coef)
        if alpha == 1:
            return self.log_ratios
        return ((alpha - 1) * self.log_ratios).clamp(max=_LARGEST_EXPONENT).expm1() / (alpha - 1)

    @cached_property
    def margin(self) -> Tensor:
        """[pairs]. Beta times the chosen answer's score minus the rejected one's."""
        chosen, rejected = (self.flags.beta * self.scores).unbind(-1)
        return chosen - rejected

    @cached_property
    def weights(self) -> Tensor:
        """[pairs], with no gradient. WPO's weights (arXiv 2406.11827), which need `log_sum_squared_probs`."""
        aligned_logps = self.batch.logps - self.batch.from_logits[_LOG_SUM_SQUARED_PROBS]
        return (self.answer_sum(aligned_logps.detach()) / self.lengths).sum(-1).exp()

    def answer_sum(self, values: Tensor) -> Tensor:
        """[pairs, 2]. The sum of `values`, [completions, tokens], over each answer."""
        return values.where(self.answer_mask, 0.0).sum(-1).view(-1, 2)

    def store(self, name: str, values: Tensor) -> None:
        """Keep `values` of [pairs, 2] with the completions, under `name`, as `Batch.store` does for tokens."""
        self.batch.store(name, values.reshape(-1, 1))

    def stored(self, name: str) -> Tensor:
        """[pairs, 2]. What `store` has kept under `name`, for this batch's pairs."""
        first_unmasked = self.batch.mask.int().argmax(-1, keepdim=True)
        return self.batch.stored(name).gather(-1, first_unmasked).view(-1, 2)

    def _discounted_sum(self, values: Tensor) -> Tensor:
        """`answer_sum`, in which the tokens beyond the shorter answer's length count `ld_alpha` times."""
        if self.flags.ld_alpha is None:
            return self.answer_sum(values)
        shorter = self.lengths.amin(-1, keepdim=True).expand(-1, 2).reshape(-1, 1)  # [completions, 1]
        is_within_shorter = self.answer_mask.cumsum(-1) <= shorter
        return self.answer_sum(values.where(is_within_shorter, self.flags.ld_alpha * values))


def log_sum_squared_probs(logits: Tensor) -> dict[str, Tensor]:
    """What `Algorithm.reduce_logits` has to return for `Pairs.weights`, from `logits` of [tokens, vocabulary]."""
    logits = logits.detach()
    return {_LOG_SUM_SQUARED_PROBS: (2 * logits).logsumexp(-1) - 2 * logits.logsumexp(-1)}


def pair_totals(groups: Sequence[Group]) -> dict[str, float]:
    """The counts over the step's `groups` that `sft` and `orpo` divide by, for `Algorithm.normalizers`."""
    chosen = [group.completions[0] for group in groups]
    tokens = sum(sum(answer.mask) for answer in chosen)
    prompt_tokens = sum(sum(answer.token_data.get(_IS_PROMPT, ())) for answer in chosen)
    return {"chosen_tokens": tokens - prompt_tokens, "prompt_and_chosen_tokens": tokens}


def with_prompt_in_answers(pair: Group) -> Group:
    """A copy of `pair` whose completions start with its prompt, for `orpo`, which trains on the prompt too.

    Only completions have log-probs. The prompt's first token, which has none, remains as the group's prompt.
    """
    chosen, rejected = pair.completions
    moved = pair.prompt_ids[1:]
    completions = [_after_prompt(moved, chosen, trained=True), _after_prompt(moved, rejected, trained=False)]
    return replace(pair, prompt_ids=pair.prompt_ids[:1], completions=completions)


def _after_prompt(prompt_ids: list[int], answer: Completion, trained: bool) -> Completion:
    count = len(prompt_ids)
    joined = Completion(prompt_ids + answer.ids, [trained] * count + answer.mask, finished=answer.finished)
    joined.token_data[_IS_PROMPT] = [1.0] * count + [0.0] * len(answer.ids)
    if answer.ref_logps is not None:  # precomputed, for another loss beside orpo
        joined.ref_logps = answer.ref_logps.new_zeros(len(joined.ids))
        joined.ref_logps[count:] = answer.ref_logps
    return joined
