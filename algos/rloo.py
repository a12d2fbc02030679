"""RLOO (arXiv 2402.14740), with the KL penalty in the reward and one clipped ratio for each sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import TYPE_CHECKING

from algos import Batch, OnlineAlgorithm, Step, UserError, flag
from rollout import Group, completions_of

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class RLOO(OnlineAlgorithm):
    """REINFORCE Leave-One-Out: a sample's baseline is the mean reward of the others for its prompt."""

    config_id = "algos.rloo"
    loss_scales_with_advantage = True
    reads_all_tokens = False

    num_generations: int = flag(2, "Samples for each prompt, which are each other's baseline", minimum=2, maximum=2**16)
    beta: float = flag(0.05, "Weight of the KL in the reward; with 0 there is no reference", minimum=0, maximum=10**6)
    epsilon: float = flag(0.2, "A sequence's ratio is clipped at 1 - epsilon from below", minimum=0, maximum=1e30)
    epsilon_high: float | None = flag(
        None, "A sequence's ratio is clipped at 1 + this from above; by default epsilon", minimum=0, maximum=1e30
    )
    num_iterations: int = flag(1, "Optimizer steps on each batch of samples", minimum=1, maximum=10_000)
    normalize_advantages: bool = flag(False, "Divide the advantages by their standard deviation over the step")
    reward_clip_range: list[float] | None = flag(
        None, "The lowest and the highest reward; others are clipped before the KL penalty", minimum=-1e30, maximum=1e30
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds = self.reward_clip_range
        if bounds is not None and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise UserError("--reward_clip_range takes two numbers, the lower one first, such as -1 1.")

    def advantages(self, group: Group) -> list[float]:
        lowest, highest = self.reward_clip_range or (-math.inf, math.inf)
        return _leave_one_out([min(max(reward, lowest), highest) for reward in group.rewards])

    def collect(self, step: Step) -> list[Group]:
        groups = self.sample(step, step.rows)
        if self.needs_reference and step.sampled_finite:
            self._subtract_kl(step, groups)
        if self.normalize_advantages:
            _normalize(groups)
        return groups

    def _subtract_kl(self, step: Step, groups: list[Group]) -> None:
        """Take beta times its log-ratio off each reward. The baseline is linear, so the advantages can be adjusted."""
        batch = step.forward(groups)
        log_ratios = batch.logps - batch.ref_logps  # [completions, tokens]
        step.metrics["kl"] = batch.token_mean(log_ratios).item()
        kl_of = dict(zip(batch.completions, log_ratios.sum(-1).tolist(), strict=True))
        for group in groups:
            scored = [completion for completion in group.completions if completion.reward is not None]
            penalties = _leave_one_out([self.beta * kl_of[completion] for completion in scored])
            for completion, penalty in zip(scored, penalties, strict=True):
                completion.advantage = (completion.advantage or 0.0) - penalty
        for completion in batch.completions:
            completion.old_logps = None  # the first update takes its own, so that rounding cannot move its ratio from 1

    def normalizers(self, groups: Sequence[Group]) -> dict[str, float]:
        samples = completions_of(groups)  # truncated ones count even if they are masked, as in TRL
        failed = sum(sample.failed for sample in samples)
        return super().normalizers(groups) | {"samples": len(samples) - failed}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        ratio = (batch.logps - batch.old_logps).sum(-1, keepdim=True).exp()  # [completions, 1]
        advantages = batch.advantages  # [completions, 1]
        low = 1 - self.epsilon
        high = 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
        clipped_low = (ratio < low) & (advantages < 0)
        clipped_high = (ratio > high) & (advantages > 0)
        per_sample = {
            "loss": -(ratio * advantages).minimum(ratio.clamp(low, high) * advantages),
            "clip_ratio/low_mean": clipped_low,
            "clip_ratio/high_mean": clipped_high,
            "clip_ratio/region_mean": clipped_low | clipped_high,
        }
        return {name: values.sum() / batch.totals["samples"] for name, values in per_sample.items()}


def _leave_one_out(values: list[float]) -> list[float]:
    """Each value minus the mean of the others, or 0 if there are no others."""
    count = len(values)
    if count < 2:
        return [0.0] * count
    overall = mean(values)  # exact, so that equal values give exactly 0
    return [(value - overall) * count / (count - 1) for value in values]


def _normalize(groups: list[Group]) -> None:
    """Scale the advantages of the samples that have a baseline. Their mean is 0 already."""
    compared = completions_of([group for group in groups if len(group.rewards) > 1])
    advantages = [completion.advantage or 0.0 for completion in compared if completion.reward is not None]
    std = math.hypot(*advantages) / math.sqrt(max(1, len(advantages) - 1))
    for completion in compared:
        completion.advantage = (completion.advantage or 0.0) / (std + 1e-4)


if __name__ == "__main__":
    RLOO.main()
