"""GRPO (arXiv 2402.03300), with the variants of DAPO, Dr. GRPO, GSPO and CISPO."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from statistics import mean, stdev
from typing import TYPE_CHECKING, Literal

from algos import Batch, OnlineAlgorithm, Step, flag
from rollout import Group, completions_of

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class GRPO(OnlineAlgorithm):
    """Group Relative Policy Optimization: each sample is judged against the others for its prompt."""

    loss_scales_with_advantage = True

    num_generations: int = flag(
        8, "Samples for each prompt, which are compared with each other", minimum=2, maximum=2**16
    )
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = flag("dapo", "How token losses are formed and averaged")
    epsilon: float = flag(0.2, "Ratios are clipped at 1 - epsilon from below", minimum=0, maximum=1e30)
    epsilon_high: float | None = flag(
        None,
        "Ratios are clipped at 1 + this from above, or in cispo at this; by default epsilon",
        minimum=0,
        maximum=1e30,
    )
    importance_sampling_level: Literal["token", "sequence"] = flag(
        "token", "One ratio for each token, or for each sequence (GSPO)"
    )
    num_iterations: int = flag(1, "Optimizer steps on each batch of samples", minimum=1, maximum=10_000)
    scale_rewards: Literal["group", "batch", "none"] = flag(
        "group", "Whose standard deviation divides the advantages", synonyms={"true": "group", "false": "none"}
    )
    dynamic_sampling: bool = flag(False, "Replace groups whose rewards are all equal with further prompts")
    max_refill_rounds: int = flag(3, "The most rounds of replacement in a step", minimum=1, maximum=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_type == "cispo" and self.high < 1:
            warnings.warn(f"cispo caps every ratio at {self.high}, below 1. Try --epsilon_high 5.", stacklevel=3)

    @property
    def high(self) -> float:
        """`epsilon_high`, or `epsilon` if that is not given."""
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    def advantages(self, group: Group) -> list[float]:
        baseline = mean(group.rewards)  # exact, so that equal rewards give exactly 0
        scale = _std(group.rewards) if self.scale_rewards == "group" else 1.0
        return [(reward - baseline) / scale for reward in group.rewards]

    def collect(self, step: Step) -> list[Group]:
        groups = self.sample(step, step.rows)
        if self.dynamic_sampling:
            groups = self._refill(step, groups)
        if self.scale_rewards == "batch":
            scale = _std([reward for group in groups for reward in group.rewards])
            for completion in completions_of(groups):
                completion.advantage = (completion.advantage or 0.0) / scale
        return groups

    def _refill(self, step: Step, groups: list[Group]) -> list[Group]:
        """DAPO's dynamic sampling."""
        rewards = [reward for group in groups for reward in group.rewards]
        if rewards:
            step.metrics["dynamic_sampling/unfiltered_reward"] = mean(rewards)
        step.metrics["dynamic_sampling/replaced_groups"] = 0
        for _ in range(self.max_refill_rounds):
            varied = [group for group in groups if len(set(group.rewards)) > 1]
            missing = len(groups) - len(varied)
            if not missing:
                break
            groups = varied + self.sample(step, step.more_rows(missing))
            step.metrics["dynamic_sampling/replaced_groups"] += missing
        return groups

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        log_ratio = batch.logps - batch.old_logps  # [completions, tokens]
        if self.importance_sampling_level == "sequence":
            log_ratio = log_ratio.sum(-1, keepdim=True) / batch.lengths  # [completions, 1]
        ratio = log_ratio.exp()
        advantages = batch.advantages  # [completions, 1]

        if self.loss_type == "cispo":
            token_loss = -ratio.clamp(max=self.high).detach() * advantages * batch.logps
            clipped = {"cispo_clip_ratio": (ratio > self.high) & (advantages > 0)}
        else:
            clipped_ratio = ratio.clamp(1 - self.epsilon, 1 + self.high)
            token_loss = -(ratio * advantages).minimum(clipped_ratio * advantages)
            clipped_low = (ratio < 1 - self.epsilon) & (advantages < 0)
            clipped_high = (ratio > 1 + self.high) & (advantages > 0)
            clipped = {
                "clip_ratio/low_mean": clipped_low,
                "clip_ratio/high_mean": clipped_high,
                "clip_ratio/region_mean": clipped_low | clipped_high,
            }
        clip_ratios = {name: batch.token_mean(tokens.float()) for name, tokens in clipped.items()}
        return self.with_kl(batch, token_loss) | clip_ratios

    def reduce(self, batch: Batch, values: Tensor) -> Tensor:
        if self.loss_type == "grpo":
            return batch.sequence_mean(values)
        if self.loss_type == "dr_grpo":
            return values.where(batch.mask, 0.0).sum() / (batch.totals["sequences"] * self.max_completion_length)
        return batch.token_mean(values)


def _std(rewards: list[float]) -> float:
    """With TRL's 1e-4 added, so that it can be divided by."""
    return (stdev(rewards) if len(rewards) > 1 else 0.0) + 1e-4


if __name__ == "__main__":
    GRPO.main()
