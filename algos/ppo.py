"""PPO (arXiv 1707.06347), as it is used for language models (arXiv 2403.17031)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from algos import Batch, Critic, OnlineAlgorithm, Step, flag
from rollout import Group, completions_of

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class PPO(OnlineAlgorithm):
    """Proximal Policy Optimization: a critic learns each token's value, which is the baseline of its advantage."""

    reads_all_tokens = False

    num_generations: int = flag(1, "Samples for each prompt", minimum=1, maximum=2**16)
    num_iterations: int = flag(1, "Optimizer steps on each batch", minimum=1, maximum=10_000, alias="num_ppo_epochs")
    beta: float = flag(0.05, "Weight of the KL penalty in the reward", minimum=0, maximum=10**6, alias="kl_coef")
    gamma: float = flag(1.0, "Discount for each token", minimum=0, maximum=1)
    lam: float = flag(0.95, "GAE's lambda: 0 trusts the critic, and 1 the rewards", minimum=0, maximum=1)
    epsilon: float = flag(0.2, "Ratios are clipped this far from 1", minimum=0, maximum=1e30, alias="cliprange")
    cliprange_value: float = flag(0.2, "Values are clipped this far from the old ones", minimum=0, maximum=1e30)
    vf_coef: float = flag(0.1, "Weight of the value loss", minimum=0, maximum=10**6)
    value_model: Any = flag(None, "Hub id or folder that the critic starts from; by default the policy")
    critic_learning_rate: float | None = flag(None, "By default learning_rate", minimum=0, maximum=1e30)

    @property
    def extra_models(self) -> Sequence[Critic]:
        return [Critic(self.value_model, self.critic_learning_rate)]

    def advantages(self, group: Group) -> list[float]:
        return group.rewards  # `collect` turns them into one for each token

    def collect(self, step: Step) -> list[Group]:
        groups = self.sample(step, step.rows)
        for completion in completions_of(groups):
            if completion.reward is None:  # a reward of 0 would teach the critic something false
                completion.mask_out()
        batch = step.forward(groups)

        is_last = batch.mask & (batch.mask.cumsum(-1) == batch.lengths)  # [completions, tokens]
        rewards = batch.advantages.where(is_last, 0.0) - self.beta * (batch.old_logps - batch.ref_logps)
        advantages = _gae(rewards, batch.values, batch.mask, self.gamma, self.lam)
        returns = advantages + batch.values
        batch.store("returns", returns)
        batch.store("old_values", batch.values)

        variance = _variance(advantages[batch.mask])
        batch.set_advantages((advantages - batch.token_mean(advantages)) / (variance + 1e-8) ** 0.5)
        if _variance(returns[batch.mask]):
            step.metrics["critic/explained_variance"] = 1 - variance / _variance(returns[batch.mask])
        return groups

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        ratio = (batch.logps - batch.old_logps).exp()  # [completions, tokens]
        policy_loss = -batch.advantages * ratio
        clipped_policy_loss = -batch.advantages * ratio.clamp(1 - self.epsilon, 1 + self.epsilon)

        returns = batch.stored("returns")
        old_values = batch.stored("old_values")
        clipped_values = batch.values.clamp(old_values - self.cliprange_value, old_values + self.cliprange_value)
        value_loss = (batch.values - returns) ** 2 / 2
        clipped_value_loss = (clipped_values - returns) ** 2 / 2

        per_token = {
            "loss/policy": policy_loss.maximum(clipped_policy_loss),
            "loss/value": value_loss.maximum(clipped_value_loss),
            "clip_ratio/region_mean": (clipped_policy_loss > policy_loss).float(),
            "clip_ratio/value": (clipped_value_loss > value_loss).float(),
            "critic/mean_value": batch.values,
        }
        if self.needs_reference:
            per_token["kl"] = batch.old_logps - batch.ref_logps
        metrics = {name: batch.token_mean(values) for name, values in per_token.items()}
        return {"loss": metrics["loss/policy"] + self.vf_coef * metrics["loss/value"]} | metrics


def _gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalized advantage estimation, over [completions, tokens]. Tokens outside `mask` are stepped over."""
    advantages = rewards.new_zeros(rewards.shape)
    next_value = rewards.new_zeros(len(rewards))  # [completions]
    next_advantage = rewards.new_zeros(len(rewards))
    for token in reversed(range(rewards.shape[1])):
        error = rewards[:, token] + gamma * next_value - values[:, token]
        advantages[:, token] = error + gamma * lam * next_advantage
        next_value = values[:, token].where(mask[:, token], next_value)
        next_advantage = advantages[:, token].where(mask[:, token], next_advantage)
    return advantages.where(mask, 0.0)


def _variance(values: Tensor) -> float:
    return float(values.var()) if len(values) > 1 else 0.0


if __name__ == "__main__":
    PPO.main()
