"""The entropy bonus, with a fixed weight or with adaptive entropy control (Skywork-OR1, arXiv 2505.22312)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.losses.policy_flags import PolicyLossFlags
from algos.losses.token_selection import entropy_bonus
from rollout import Group
from sharding import UserError, flag

if TYPE_CHECKING:
    from torch import Tensor

_CONTROLLED_ENTROPY = "adaptive_entropy/entropy"
_CONTROL_FLAGS = ("entropy_coef_min", "entropy_coef_max", "entropy_coef_delta", "entropy_target")


@dataclass(kw_only=True)
class EntropyControl(PolicyLossFlags, Algorithm):
    """`PolicyLossFlags`, with the flags and the state that adapt `entropy_coef` as the run goes on."""

    use_adaptive_entropy: bool = flag(
        False, "Raise entropy_coef while the entropy is at most entropy_target; above, lower it and give no bonus"
    )
    entropy_coef_min: float = flag(0.0, "The lowest adapted entropy_coef", minimum=-(10**6), maximum=10**6)
    entropy_coef_max: float = flag(1.0, "The highest adapted entropy_coef", minimum=-(10**6), maximum=10**6)
    entropy_coef_delta: float = flag(0.005, "How far entropy_coef moves in a step", minimum=0, maximum=10**6)
    entropy_target: float = flag(0.2, "The mean entropy in nats below which the bonus acts", minimum=0, maximum=10**6)

    _last_update = None  # the weight after the last update, and that update's entropy

    def __post_init__(self) -> None:
        super().__post_init__()
        flags = self.builtin_flags
        if flags.entropy_coef_min > flags.entropy_coef_max:
            raise UserError("--entropy_coef_min is above --entropy_coef_max. Change one of them.")
        for item in fields(EntropyControl):
            is_given = item.name in _CONTROL_FLAGS and getattr(flags, item.name) != item.default
            if is_given and not flags.use_adaptive_entropy:
                warnings.warn(f"--{item.name} has no effect without --use_adaptive_entropy.", stacklevel=4)

    @property
    def needs_entropy_gradient(self) -> bool:
        flags = self.builtin_flags
        return flags.use_adaptive_entropy or flags.entropy_coef != 0

    def with_entropy_bonus(self, batch: Batch, shares: dict[str, Tensor]) -> dict[str, Tensor]:
        """The `shares` that `loss` returns for `batch`, with the bonus taken off the loss if there is one."""
        flags = self.builtin_flags
        if not (flags.use_adaptive_entropy or flags.entropy_coef):
            return shares
        entropy = entropy_bonus(batch, flags)
        weight = flags.entropy_coef
        if flags.use_adaptive_entropy:
            adapted, last_entropy = self._last_update or (weight, math.inf)
            weight = adapted if last_entropy <= flags.entropy_target else 0.0
            shares = shares | {_CONTROLLED_ENTROPY: entropy}
        return shares | {"policy_loss": shares["loss"], "loss": shares["loss"] - weight * entropy}

    def review_data(self, rows: Sequence[Group], context_length: int) -> None:
        super().review_data(rows, context_length)
        vars(self).pop("_last_update", None)  # of an earlier run with this object

    def review_update(self, metrics: Mapping[str, float]) -> dict[str, float]:
        flags = self.builtin_flags
        if not flags.use_adaptive_entropy or _CONTROLLED_ENTROPY not in metrics:
            return {}
        weight = self._last_update[0] if self._last_update else flags.entropy_coef
        entropy = metrics[_CONTROLLED_ENTROPY]
        if entropy <= flags.entropy_target:
            weight = min(weight + flags.entropy_coef_delta, flags.entropy_coef_max)
        else:
            weight = max(weight - flags.entropy_coef_delta, flags.entropy_coef_min)
        self._last_update = (weight, entropy)
        return {"entropy_coef": weight}

    def state_dict(self) -> dict[str, Any]:
        """The adapted weight, for a checkpoint. A subclass with a state of its own adds that to this."""
        if self._last_update is None:
            return {}
        weight, entropy = self._last_update
        return {"entropy_control": {"initial": self.builtin_flags.entropy_coef, "weight": weight, "entropy": entropy}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned as `state`. A changed `entropy_coef` replaces the adapted weight."""
        flags = self.builtin_flags
        control = state.get("entropy_control")
        if control and flags.use_adaptive_entropy:
            weight = control["weight"] if control["initial"] == flags.entropy_coef else flags.entropy_coef
            self._last_update = (weight, control["entropy"])
