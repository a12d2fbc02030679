"""What a loss sees."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Batch:
    """One micro-batch, as [completions, tokens]. Log-probs are 0 outside the mask, so nothing overflows there."""

    logps: Tensor  # the policy's, with their gradient
    old_logps: Tensor  # the policy's at the first update on these completions
    ref_logps: Tensor  # the reference's, or the old ones if there is no reference
    mask: Tensor  # bool
    advantages: Tensor  # [completions, 1]
    totals: dict[str, float]  # the algorithm's normalizers, each at least 1 if it was 0

    def __post_init__(self) -> None:
        self.logps, self.old_logps, self.ref_logps = (
            logps.where(self.mask, 0.0) for logps in (self.logps, self.old_logps, self.ref_logps)
        )
        self.totals = {name: total or 1 for name, total in self.totals.items()}

    @property
    def lengths(self) -> Tensor:
        """[completions, 1]: the tokens in the mask, and at least 1."""
        return self.mask.sum(-1, keepdim=True).clamp(min=1)

    @property
    def kl(self) -> Tensor:
        """Each token's estimate of KL(policy, reference). The ratio, 1 in value on-policy, unbiases its gradient."""
        gap = self.ref_logps - self.logps
        return (self.logps - self.old_logps).exp() * (gap.expm1() - gap)

    def token_mean(self, values: Tensor) -> Tensor:
        """This batch's share of the mean over all of the step's tokens."""
        return values.where(self.mask, 0.0).sum() / self.totals["tokens"]

    def sequence_mean(self, values: Tensor) -> Tensor:
        """This batch's share of the mean, over the step's completions, of each one's own mean."""
        return (values.where(self.mask, 0.0) / self.lengths).sum() / self.totals["sequences"]
