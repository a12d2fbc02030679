"""The policy-gradient losses. Each gives every token's loss, and the algorithm then averages those."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from algos.base.batch import Batch
from algos.losses.policy_flags import PolicyLossFlags

if TYPE_CHECKING:
    from torch import Tensor

# VESPO's bounds on log-ratios, and its least decay.
_LOWEST_LOG_WEIGHT = math.log(1e-8)
_HIGHEST_LOG_WEIGHT = 20.0
_LEAST_DECAY = 1e-4


class TokenLoss(NamedTuple):
    """What a function of `POLICY_LOSSES` returns. Each is called as `function(batch, flags)`.

    Attributes:
        values: [completions, tokens], or [completions, 1] if a completion's tokens all have the same loss.
        metrics: The batch's share of each of the loss's own metrics.
    """

    values: Tensor
    metrics: dict[str, Tensor]


def clipped(batch: Batch, flags: PolicyLossFlags) -> TokenLoss:
    """PPO's clipped objective. With `delta` it is two-sided (arXiv 2505.07291)."""
    advantages = batch.advantages
    ratio = _ratio(batch, flags)
    clipped_ratio = ratio.clamp(1 - flags.epsilon, 1 + flags.high)
    if flags.delta is not None:
        ratio = ratio.clamp(max=flags.delta)
    values = -(ratio * advantages).minimum(clipped_ratio * advantages)

    clipped_low = (ratio < 1 - flags.epsilon) & (advantages < 0)
    clipped_high = (ratio > 1 + flags.high) & (advantages > 0)
    metrics = {
        "clip_ratio/low_mean": batch.token_mean(clipped_low.float()),
        "clip_ratio/high_mean": batch.token_mean(clipped_high.float()),
        "clip_ratio/region_mean": batch.token_mean((clipped_low | clipped_high).float()),
    }
    return TokenLoss(values, metrics)


def cispo(batch: Batch, flags: PolicyLossFlags) -> TokenLoss:
    """REINFORCE, weighted by a capped ratio, so that no token loses its gradient."""
    ratio = _ratio(batch, flags).detach()
    values = -ratio.clamp(max=flags.high) * batch.advantages * batch.logps
    capped = (ratio > flags.high) & (batch.advantages > 0)
    return TokenLoss(values, {"cispo_clip_ratio": batch.token_mean(capped.float())})


def sapo(batch: Batch, flags: PolicyLossFlags) -> TokenLoss:
    """A smooth gate in place of clipping (arXiv 2511.20347). Its slope is 1 where the ratio is 1."""
    temperature = _choose(batch.advantages > 0, flags.sapo_temperature_pos, flags.sapo_temperature_neg)
    gate = 4 / temperature * (temperature * (_ratio(batch, flags) - 1)).sigmoid()
    return TokenLoss(-gate * batch.advantages, {})


def vespo(batch: Batch, flags: PolicyLossFlags) -> TokenLoss:
    """REINFORCE, weighted by phi(w) = w^k exp(lambda (1 - w)) of the whole sequence's ratio w."""
    log_ratios = (batch.logps.detach() - batch.old_logps).clamp(-_HIGHEST_LOG_WEIGHT, _HIGHEST_LOG_WEIGHT)
    log_w = log_ratios.sum(-1, keepdim=True)  # [completions, 1]
    logps = batch.unweighted_logps
    if batch.importance_weights is not None:
        # The sampler's correction is a factor of w, where phi bounds it, and so must not weight the gradient as well.
        kept = batch.importance_weights > 0
        log_weights = batch.importance_weights.log().clamp(_LOWEST_LOG_WEIGHT, _HIGHEST_LOG_WEIGHT)
        log_w = log_ratios.where(kept, 0.0).sum(-1, keepdim=True) + log_weights.where(kept, 0.0).sum(-1, keepdim=True)
        logps = logps.where(kept, 0.0)
    log_w = log_w.clamp(_LOWEST_LOG_WEIGHT, _HIGHEST_LOG_WEIGHT)

    not_negative = batch.advantages >= 0
    power = _choose(not_negative, flags.vespo_k_pos, flags.vespo_k_neg)
    decay = _choose(not_negative, flags.vespo_lambda_pos, flags.vespo_lambda_neg).clamp(min=_LEAST_DECAY)
    phi = (power * log_w - decay * log_w.expm1()).exp().nan_to_num(posinf=0.0)
    return TokenLoss(-phi * batch.advantages * logps, {"vespo/phi_seq_mean": batch.sequence_mean(phi)})


# Those that share a function differ in how the algorithm averages the tokens.
POLICY_LOSSES: dict[str, Callable[[Batch, PolicyLossFlags], TokenLoss]] = {
    "dapo": clipped,
    "grpo": clipped,
    "dr_grpo": clipped,
    "cispo": cispo,
    "bnpo": clipped,
    "sapo": sapo,
    "luspo": clipped,
    "vespo": vespo,
}


def _ratio(batch: Batch, flags: PolicyLossFlags) -> Tensor:
    """Of the policy to the old policy: [completions, tokens], or [completions, 1] at the sequence level."""
    log_ratio = batch.logps - batch.old_logps
    if flags.importance_sampling_level == "sequence":
        log_ratio = log_ratio.sum(-1, keepdim=True) / batch.lengths
    return log_ratio.exp()


def _choose(condition: Tensor, if_true: float, if_false: float) -> Tensor:
    return condition.float().fill_(if_true).where(condition, if_false)
