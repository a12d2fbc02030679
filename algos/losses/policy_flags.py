"""The flags of the policy-gradient losses."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Literal

from algos.losses.unused_flags import warn_of_unused_flags
from sharding import flag

PolicyLossType = Literal["dapo", "grpo", "dr_grpo", "cispo", "bnpo", "sapo", "luspo", "vespo"]

_READERS = {
    "delta": ["dapo", "grpo", "dr_grpo", "bnpo", "luspo"],
    "sapo_temperature_pos": ["sapo"],
    "sapo_temperature_neg": ["sapo"],
    "vespo_k_pos": ["vespo"],
    "vespo_lambda_pos": ["vespo"],
    "vespo_k_neg": ["vespo"],
    "vespo_lambda_neg": ["vespo"],
}


@dataclass(kw_only=True)
class PolicyLossFlags:
    """The flags of `POLICY_LOSSES` and of the terms around them. An algorithm gets them by inheriting from it."""

    loss_type: PolicyLossType = flag("dapo", "How token losses are formed and averaged")
    epsilon: float = flag(0.2, "Ratios are clipped at 1 - epsilon from below", minimum=0, maximum=1e30)
    epsilon_high: float | None = flag(
        None,
        "Ratios are clipped at 1 + this from above, or in cispo at this; by default epsilon",
        minimum=0,
        maximum=1e30,
    )
    delta: float | None = flag(None, "A cap on the ratio that holds for negative advantages too", above=0, maximum=1e30)
    importance_sampling_level: Literal["token", "sequence"] = flag(
        "token", "One ratio for each token, or for each sequence (GSPO)"
    )
    sapo_temperature_pos: float = flag(
        1.0, "For `sapo`: how steep the gate is, for positive advantages", minimum=1e-6, maximum=10**6
    )
    sapo_temperature_neg: float = flag(
        1.05, "For `sapo`: how steep the gate is, for other advantages", minimum=1e-6, maximum=10**6
    )
    vespo_k_pos: float = flag(
        2.0, "For `vespo`: the power that damps low ratios, for advantages from 0 up", minimum=0, maximum=10**6
    )
    vespo_lambda_pos: float = flag(
        3.0, "For `vespo`: the decay that damps high ratios, for advantages from 0 up", minimum=0, maximum=10**6
    )
    vespo_k_neg: float = flag(
        3.0, "For `vespo`: the power that damps low ratios, for negative advantages", minimum=0, maximum=10**6
    )
    vespo_lambda_neg: float = flag(
        2.0, "For `vespo`: the decay that damps high ratios, for negative advantages", minimum=0, maximum=10**6
    )
    top_entropy_quantile: float = flag(
        1.0, "Train on this share of the step's tokens, those with the highest entropy", minimum=0, maximum=1
    )
    off_policy_mask_threshold: float | None = flag(
        None,
        "Leave out samples with a negative advantage whose mean log-prob has fallen by more than this since sampling",
        above=0,
        maximum=1e30,
    )
    entropy_coef: float = flag(0.0, "Weight of the entropy bonus", minimum=-(10**6), maximum=10**6)
    use_bias_correction_kl: bool = flag(True, "Multiply the KL term by each token's ratio, which unbiases its gradient")

    @property
    def high(self) -> float:
        """`epsilon_high`, or `epsilon` if that is not given."""
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    def check_loss_flags(self) -> None:
        """Warn of flags that do not go with the loss. Call it at the end of the algorithm's `__post_init__`."""
        warn_of_unused_flags(self, _READERS, [self.loss_type])
        if self.loss_type == "cispo" and self.high < 1:
            warnings.warn(f"cispo caps every ratio at {self.high}, below 1. Try --epsilon_high 5.", stacklevel=4)
        if self.loss_type in _READERS["delta"] and self.delta is not None and self.delta < 1:
            warnings.warn(f"--delta caps every ratio at {self.delta}, below 1. Try --delta 4.", stacklevel=4)
        if self.loss_type == "luspo" and self.importance_sampling_level == "token":
            warnings.warn("luspo is meant for --importance_sampling_level sequence.", stacklevel=4)
        if self.loss_type == "vespo" and self.importance_sampling_level == "sequence":
            warnings.warn("--importance_sampling_level has no effect with --loss_type vespo.", stacklevel=4)
