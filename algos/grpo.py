"""GRPO (arXiv 2402.03300) and its variants, such as DAPO, Dr. GRPO and GSPO. The losses are in `algos/losses`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import TYPE_CHECKING, Literal

from algos import Batch, OnlineAlgorithm, Step, flag, losses
from rollout import Group, completions_of

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class GRPO(losses.EntropyControl, OnlineAlgorithm):
    """Group Relative Policy Optimization: each sample is judged against the others for its prompt."""

    loss_scales_with_advantage = True
    reads_all_tokens = False

    num_generations: int = flag(
        8, "Samples for each prompt, which are compared with each other", minimum=2, maximum=2**16
    )
    num_iterations: int = flag(1, "Optimizer steps on each batch of samples", minimum=1, maximum=10_000)
    scale_rewards: Literal["group", "batch", "none"] = flag(
        "group", "Whose standard deviation divides the advantages", synonyms={"true": "group", "false": "none"}
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = flag(
        "sum_then_normalize", "Normalize the rewards' sum, or each reward before they are added up (GDPO)"
    )
    dynamic_sampling: bool = flag(False, "Replace groups whose rewards are all equal with further prompts")
    max_refill_rounds: int = flag(3, "The most rounds of replacement in a step", minimum=1, maximum=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.builtin_flags.check_loss_flags()
        if self.builtin_flags.multi_objective_aggregation == "normalize_then_sum" and self.scale_rewards != "group":
            warnings.warn("--scale_rewards has no effect with normalize_then_sum.", stacklevel=3)
        if self.builtin_flags.loss_type == "vespo":  # it logs a mean over all samples, so none may be skipped
            self.loss_scales_with_advantage = False  # type: ignore[misc]

    def advantages(self, group: Group) -> list[float]:
        baseline = mean(group.rewards)  # exact, so that equal rewards give exactly 0
        scale = losses.reward_scale(group.rewards) if self.scale_rewards == "group" else 1.0
        return [(reward - baseline) / scale for reward in group.rewards]

    def collect(self, step: Step) -> list[Group]:
        groups = self.sample(step, step.rows)
        if self.dynamic_sampling:
            groups = self._refill(step, groups)
        if self.builtin_flags.multi_objective_aggregation == "normalize_then_sum":
            losses.normalize_then_sum(groups, step.reward_weights)
        elif self.scale_rewards == "batch":
            scale = losses.reward_scale([reward for group in groups for reward in group.rewards])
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

    def step_statistics(self, groups: Sequence[Group], forward: Callable[[Sequence[Group]], Batch]) -> dict[str, float]:
        flags = self.builtin_flags
        statistics = {"entropy_coef": flags.entropy_coef} if flags.entropy_coef else {}
        if groups and flags.top_entropy_quantile < 1:
            statistics |= losses.select_high_entropy_tokens(groups, forward(groups), flags.top_entropy_quantile)
        return statistics

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        flags = self.builtin_flags
        # A subclass may add a loss type that only averages the clipped loss in its own way.
        policy_loss = losses.POLICY_LOSSES.get(flags.loss_type, losses.POLICY_LOSSES["dapo"])
        token_loss, metrics = policy_loss(batch, flags)
        shares = self.with_kl(batch, token_loss.where(losses.selected_tokens(batch, flags), 0.0))
        return self.with_entropy_bonus(batch, shares) | metrics

    def token_kl(self, batch: Batch) -> Tensor:
        if self.builtin_flags.use_bias_correction_kl:
            return batch.kl
        log_ratio = batch.ref_logps - batch.logps
        return log_ratio.expm1() - log_ratio

    def reduce(self, batch: Batch, values: Tensor) -> Tensor:
        loss_type = self.builtin_flags.loss_type
        if loss_type in ("grpo", "sapo"):
            return batch.sequence_mean(values)
        if loss_type == "dr_grpo":
            return values.where(batch.mask, 0.0).sum() / (batch.totals["sequences"] * self.max_completion_length)
        if loss_type == "luspo":
            return values.where(batch.mask, 0.0).sum() / batch.totals["sequences"]
        return batch.token_mean(values) if loss_type == "bnpo" else batch.generation_mean(values)


if __name__ == "__main__":
    GRPO.main()
