"""ReMax (arXiv 2310.10505)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from algos import Batch, OnlineAlgorithm, flag
from rollout import Group

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class ReMax(OnlineAlgorithm):
    """ReMax: REINFORCE with the reward of the greedy completion as its baseline."""

    needs_greedy = True
    loss_scales_with_advantage = True
    reads_all_tokens = False

    loss_type: Literal["dapo", "grpo"] = flag("dapo", "Average over all tokens (dapo), or within each sample (grpo)")
    gamma: float = flag(1.0, "Discount on a token's advantage, for each token up to the end", above=0, maximum=1)

    def advantages(self, group: Group) -> list[float]:
        baseline = group.greedy.reward if group.greedy else None
        return [0.0 if baseline is None else reward - baseline for reward in group.rewards]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        remaining = batch.mask.flip(-1).cumsum(-1).flip(-1)  # [completions, tokens], 1 at the last token
        token_loss = -batch.advantages * self.gamma**remaining * batch.logps
        return self.with_kl(batch, token_loss)

    def reduce(self, batch: Batch, values: Tensor) -> Tensor:
        return batch.sequence_mean(values) if self.loss_type == "grpo" else batch.token_mean(values)


if __name__ == "__main__":
    ReMax.main()
