"""What a loss sees."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Batch:
    """One micro-batch, with a row for each completion and a column for each of its tokens. Prompts are not in it.

    With `Algorithm.whole_groups`, a group's completions are consecutive rows, in the order of `group.completions`. So
    for pairs made as (chosen, rejected), even rows are chosen and odd rows rejected. Otherwise, rely on no order.

    Log-probs are 0 outside the mask, so they can be summed, and nothing overflows there.

    Attributes:
        logps: [completions, tokens]. The policy's log-probs, with their gradient.
        old_logps: [completions, tokens]. The policy's at the first update on these completions, with no gradient.
        ref_logps: [completions, tokens]. The reference's, or `old_logps` if there is no reference.
        mask: [completions, tokens] of bool. True for the tokens that count in the loss, and False for padding.
        advantages: [completions, 1]. Each completion's advantage, or 0 if it has none.
        totals: `Algorithm.normalizers` over the whole step: by default `groups`, `sequences` and `tokens`. A count of
            0 is given as 1.
    """

    logps: Tensor
    old_logps: Tensor
    ref_logps: Tensor
    mask: Tensor
    advantages: Tensor
    totals: dict[str, float]

    def __post_init__(self) -> None:
        self.logps = self.logps.where(self.mask, 0.0)
        self.old_logps = self.old_logps.where(self.mask, 0.0)
        self.ref_logps = self.ref_logps.where(self.mask, 0.0)
        self.totals = {name: total or 1 for name, total in self.totals.items()}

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

    def sequence_mean(self, values: Tensor) -> Tensor:
        """This batch's share of the mean, over the step's completions, of each one's own mean of `values`."""
        return (values.where(self.mask, 0.0) / self.lengths).sum() / self.totals["sequences"]
