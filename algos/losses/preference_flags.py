"""The flags of the losses on pairs."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from algos.losses.unused_flags import warn_of_unused_flags
from sharding import UserError, flag

PreferenceLossType = Literal[
    "sigmoid",
    "hinge",
    "ipo",
    "robust",
    "apo_zero",
    "apo_down",
    "sigmoid_norm",
    "sft",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "aot",
    "aot_unpaired",
    "discopop",
    "udpo",
    "simpo",
    "orpo",
]

_REFERENCE_FREE = ("simpo", "orpo")
_SORTING = ("aot", "aot_unpaired")
# An f-divergence leaves a term for the prompt in each answer's score, which cancels only in their difference.
_NOT_OF_A_SCORE_DIFFERENCE = ("apo_zero", "apo_down", "nca_pair", "bco_pair", "sppo_hard", *_SORTING, *_REFERENCE_FREE)
_READERS = {
    "label_smoothing": ["robust", "exo_pair", "udpo", "aot", "aot_unpaired", "simpo"],
    "discopop_tau": ["discopop"],
    "simpo_gamma": ["simpo"],
    "alpha": ["simpo"],
}


@dataclass(kw_only=True)
class PreferenceLossFlags:
    """The flags of `PREFERENCE_LOSSES`. An algorithm gets them by inheriting from it."""

    beta: float = flag(
        0.1, "The higher, the closer the policy stays to the reference", above=0, minimum=1e-12, maximum=10**6
    )
    loss_type: list[PreferenceLossType] = flag(["sigmoid"], "The loss, or several to add up")
    loss_weights: list[float] | None = flag(
        None, "A weight for each loss; by default 1", minimum=-(10**6), maximum=10**6
    )
    label_smoothing: float = flag(
        0.0, "The share of pairs that are mislabelled, for the losses that allow for it", minimum=0, below=0.5
    )
    discopop_tau: float = flag(0.05, "For `discopop`: the temperature of its blend", minimum=1e-12, maximum=10**6)
    simpo_gamma: float = flag(0.5, "For `simpo`: the margin to reach", minimum=-(10**6), maximum=10**6)
    alpha: float = flag(0.0, "For `simpo`: the shape of its reward, as in AlphaPO; 0 is off", minimum=-100, maximum=100)
    ld_alpha: float | None = flag(
        None, "Weight of the tokens by which one answer is longer than the other (LD-DPO)", minimum=0, maximum=1
    )
    use_weighting: bool = flag(False, "Weight each pair by how likely the policy finds its answers (WPO)")
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = flag(
        "reverse_kl", "The divergence that holds the policy near the reference (f-DPO)"
    )
    f_alpha_divergence_coef: float = flag(0.5, "The alpha of `alpha_divergence`", minimum=-(10**6), maximum=10**6)

    @property
    def is_reference_free(self) -> bool:
        """Whether the losses are SimPO or ORPO, with nothing beside them but `sft`."""
        others = set(self.loss_type) - {"sft"}  # alone it keeps the reference, which its logged rewards are made of
        return bool(others) and others <= set(_REFERENCE_FREE)

    @property
    def sorts_pairs(self) -> bool:
        """Whether a loss sorts the step's pairs, and so needs `store_sorted_partners`."""
        return any(name in _SORTING for name in self.loss_type)

    def check_loss_flags(self) -> None:
        """Refuse, or warn of, flags that do not go with the losses. Call it at the end of `__post_init__`."""
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise UserError(f"--loss_weights needs one value for each --loss_type: {' '.join(self.loss_type)}.")
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise UserError("--loss_type exo_pair is infinite without --label_smoothing. Try --label_smoothing 1e-3.")
        if self.f_divergence_type != "reverse_kl":
            self._refuse_with(_NOT_OF_A_SCORE_DIFFERENCE, f"--f_divergence_type {self.f_divergence_type}")
        if self.use_weighting:
            self._refuse_with(_SORTING + _REFERENCE_FREE, "--use_weighting")
        if self.ld_alpha is not None:
            self._refuse_with(_REFERENCE_FREE, "--ld_alpha")

        warn_of_unused_flags(self, _READERS, self.loss_type)
        is_alpha_given = self.f_alpha_divergence_coef != PreferenceLossFlags.f_alpha_divergence_coef
        if is_alpha_given and self.f_divergence_type != "alpha_divergence":
            message = "--f_alpha_divergence_coef has no effect without --f_divergence_type alpha_divergence."
            warnings.warn(message, stacklevel=4)

    def _refuse_with(self, loss_types: Collection[str], option: str) -> None:
        for name in self.loss_type:
            if name in loss_types:
                raise UserError(f"{option} is not defined for --loss_type {name}. Drop it, or choose another loss.")
