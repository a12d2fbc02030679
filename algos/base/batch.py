"""What a loss sees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from rollout import Completion
from sharding import UserError

if TYPE_CHECKING:
    from torch import Tensor

_HOW_TO_ASK = {
    "entropy": "A model with a scalar head has none.",
    "values": "Declare a Critic in `extra_models`, or set `scalar_head`.",
    "columns": "Set `needs_columns = True` on the algorithm.",
}


@dataclass(kw_only=True)
class Batch:
    """One micro-batch, with a row for each completion and a column for each of its tokens. Prompts are not in it.

    With `Algorithm.whole_groups`, a group's completions are consecutive rows, in the order of `group.completions`. So
    for pairs made as (chosen, rejected), even rows are chosen and odd rows rejected. Otherwise, rely on no order.

    Log-probs and the models' other outputs are 0 outside the mask, so they can be summed, and nothing overflows there.

    Attributes:
        logps: [completions, tokens]. The policy's log-probs, with their gradient.
        old_logps: [completions, tokens]. The policy's as it was when these were collected, with no gradient.
        ref_logps: [completions, tokens]. The reference's, or `old_logps` if there is no reference.
        mask: [completions, tokens] of bool. True for the tokens that count in the loss, and False for padding.
            In an episode it is False for the environment's tokens too, so it can have holes anywhere.
        advantages: [completions, 1]. Each completion's advantage, or 0 if it has none. If any completion has
            `token_advantages`, it is [completions, tokens].
        totals: `Algorithm.normalizers` over the whole step: by default `groups`, `sequences` and `tokens`. A count of
            0 is given as 1.
        statistics: What `Algorithm.step_statistics` returned for this update.
        frozen_logps: [completions, tokens] for each `FrozenModel`, by its name.
        from_logits: [completions, tokens] for each value of `Algorithm.reduce_logits`, with its gradient.
        completions: The completion behind each row.
        optional: What is behind `entropy`, `values` and `columns`, as far as the run has them.
        sampler_gap: [completions, tokens]. `old_logps` minus the Rollout's log-probs, with both at one temperature. It
            is None unless the Rollout has its own copy of the weights.
        importance_weights: [completions, tokens] or [completions, 1]. What the loop multiplies the gradients of the
            policy's outputs by, to correct for that gap. It is None if there is no correction.
        unweighted_logps: `logps`, with a gradient that is not multiplied, for a loss that applies those weights itself.
    """

    logps: Tensor
    old_logps: Tensor
    ref_logps: Tensor
    mask: Tensor
    advantages: Tensor
    totals: dict[str, float]
    statistics: Mapping[str, float] = field(default_factory=dict)
    frozen_logps: Mapping[str, Tensor] = field(default_factory=dict)
    from_logits: Mapping[str, Tensor] = field(default_factory=dict)
    completions: Sequence[Completion] = ()
    optional: Mapping[str, Any] = field(default_factory=dict)
    sampler_gap: Tensor | None = None
    importance_weights: Tensor | None = None
    unweighted_logps: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.logps = self.logps.where(self.mask, 0.0)
        self.unweighted_logps = self.logps
        self.old_logps = self.old_logps.where(self.mask, 0.0)
        self.ref_logps = self.ref_logps.where(self.mask, 0.0)
        self.totals = {name: total or 1 for name, total in self.totals.items()}
        self.frozen_logps = {name: logps.where(self.mask, 0.0) for name, logps in self.frozen_logps.items()}
        self.from_logits = {name: values.where(self.mask, 0.0) for name, values in self.from_logits.items()}

    @cached_property
    def entropy(self) -> Tensor:
        """[completions, tokens]. The policy's entropy, with a gradient if the algorithm `needs_entropy_gradient`."""
        return self._asked_for("entropy").where(self.mask, 0.0)

    @cached_property
    def values(self) -> Tensor:
        """[completions, tokens], with a gradient. The critic's value before each token.

        With `Algorithm.scalar_head`, it is the policy's own output after each token.
        """
        return self._asked_for("values").where(self.mask, 0.0)

    @cached_property
    def columns(self) -> list[dict[str, Any]]:
        """For each completion, the `columns` of its group. The algorithm has to set `needs_columns`."""
        return self._asked_for("columns")

    @cached_property
    def ids(self) -> Tensor:
        """[completions, tokens] of int64. The token ids, also outside the mask, with 0 for padding."""
        return self._padded([completion.ids_array for completion in self.completions], np.int64)

    @cached_property
    def sampling_logps(self) -> Tensor:
        """[completions, tokens]. The Rollout's log-probs, or 0 for a completion that was not sampled."""
        logps = self._padded([completion.sampling_logps_array for completion in self.completions], np.float32)
        return logps.where(self.mask, 0.0)

    @property
    def lengths(self) -> Tensor:
        """[completions, 1]. The number of tokens in each completion's mask, and at least 1."""
        return self.mask.sum(-1, keepdim=True).clamp(min=1)

    @property
    def kl(self) -> Tensor:
        """[completions, tokens]. Each token's k3 estimate of KL(policy, reference).

        It is multiplied by the ratio of the policy to the old policy, which is 1 on-policy and unbiases its gradient.
        """
        log_ratio = self.ref_logps - self.logps
        importance_ratio = (self.logps - self.old_logps).exp()
        return importance_ratio * (log_ratio.expm1() - log_ratio)

    def token_mean(self, values: Tensor) -> Tensor:
        """This batch's share of the mean of `values`, [completions, tokens], over the step's unmasked tokens."""
        return values.where(self.mask, 0.0).sum() / self.totals["tokens"]

    def generation_mean(self, values: Tensor) -> Tensor:
        """`token_mean` of `values`, but with one weight for all of a generation's tokens, whichever step has them.

        It divides by the tokens that a step of this size has on average in that generation, as TRL's `dapo` does.
        """
        weights = [completion.generation_weight for completion in self.completions]
        if weights and None not in weights:
            values = values * self._upload(np.array(weights, np.float32))[:, None].where(self.mask, 0.0)
        return self.token_mean(values)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """This batch's share of the mean, over the step's completions, of each one's own mean of `values`."""
        return (values.where(self.mask, 0.0) / self.lengths).sum() / self.totals["sequences"]

    def set_advantages(self, advantages: Tensor) -> None:
        """Give each token its own advantage, from `advantages` of [completions, tokens]. It is for `Step.forward`."""
        self.advantages = advantages.where(self.mask, 0.0)
        for completion, row in zip(self.completions, self._unpadded(self.advantages), strict=True):
            completion.token_advantages = row
            completion.advantage = sum(row) / max(1, completion.trained_tokens)  # for the logs

    def store(self, name: str, values: Tensor) -> None:
        """Keep `values`, [completions, tokens] or [completions, 1], under `name`. It is for `Step.forward`."""
        for completion, row in zip(self.completions, self._unpadded(values.float().expand_as(self.mask)), strict=True):
            completion.token_data[name] = row

    def stored(self, name: str) -> Tensor:
        """[completions, tokens]. What `store` has kept under `name`, for this batch's completions."""
        values = self._padded([completion.token_data[name] for completion in self.completions], np.float32)
        return values.where(self.mask, 0.0)

    def _asked_for(self, name: str) -> Any:
        if name not in self.optional:
            raise UserError(f"The algorithm reads batch.{name}, which this run does not have. {_HOW_TO_ASK[name]}")
        return self.optional[name]

    def _padded(self, rows: Sequence[Any], dtype: DTypeLike) -> Tensor:
        padded = np.zeros((len(rows), self.mask.shape[1]), dtype)
        for index, row in enumerate(rows):
            padded[index, : len(row)] = row
        return self._upload(padded)

    def _upload(self, values: Any) -> Tensor:
        from sharding import upload  # only now, as it imports torch

        return upload(values, self.mask.device)

    def _unpadded(self, values: Tensor) -> list[list[float]]:
        rows = values.tolist()
        return [row[: completion.length] for completion, row in zip(self.completions, rows, strict=True)]
