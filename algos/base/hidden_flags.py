"""Keeping what a subclass defines apart from a built-in flag or loss of the same name that came with a later release.

A subclass that declares `entropy_coef` and adds its own bonus must not get the built-in bonus on top.
"""

from __future__ import annotations

import warnings
from functools import cache
from inspect import get_annotations, isfunction
from typing import Any, TypeVar

from sharding import Flag

A = TypeVar("A")

# The algorithms' flags and loss types that the first release did not have.
_LATER_FLAGS = """
    pass_at pass_reward pass_threshold delta entropy_coef top_entropy_quantile off_policy_mask_threshold
    multi_objective_aggregation use_bias_correction_kl sapo_temperature_pos sapo_temperature_neg vespo_k_pos
    vespo_lambda_pos vespo_k_neg vespo_lambda_neg ld_alpha use_weighting f_divergence_type f_alpha_divergence_coef
    discopop_tau simpo_gamma generation_kwargs eval_temperature truncation_mode alpha
    use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
"""
_LATER_LOSS_TYPES = """
    bnpo sapo luspo vespo exo_pair nca_pair bco_pair sppo_hard aot aot_unpaired discopop udpo simpo orpo
"""


def without_own_flags(algorithm: A) -> A:
    """`algorithm`, or a copy in which whatever a subclass has taken over has its built-in default."""
    defaults = _hidden_values(algorithm)
    if not defaults:
        return algorithm
    view: A = object.__new__(type(algorithm))
    vars(view).update(vars(algorithm) | defaults)
    return view


def settle_own_flags(algorithm: Any) -> None:
    """Warn of what a subclass has taken over, and undo the inherited `__init__`'s overwriting of its constants."""
    for name, default in _hidden_values(algorithm).items():
        subclass = _declaring(type(algorithm), name)[0]
        if name not in get_annotations(subclass) and getattr(algorithm, name) == default:
            setattr(algorithm, name, getattr(subclass, name))
        warnings.warn(
            f"{subclass.__name__} has its own `{name}`, so the built-in option of that name is off. Rename yours, or "
            f"if you meant the built-in one, set redeclares = {(name,)!r} in that class.",
            stacklevel=4,
        )


def _hidden_values(algorithm: Any) -> dict[str, Any]:
    cls: type = type(algorithm)
    hidden = dict(_taken_over(cls))
    if "loss_type" not in hidden:
        return hidden
    default = hidden.pop("loss_type")
    later = _LATER_LOSS_TYPES.split()
    given = algorithm.loss_type
    if isinstance(given, list) and any(name in later for name in given):
        hidden["loss_type"] = [default[0] if name in later else name for name in given]
    elif given in later:
        hidden["loss_type"] = default
    return hidden


@cache
def _taken_over(cls: type) -> dict[str, Any]:
    """The built-in default of each flag that is declared again by a subclass with code that could read it."""
    defaults: dict[str, Any] = {}
    for name in [*_LATER_FLAGS.split(), "loss_type"]:
        declaring = _declaring(cls, name)
        if len(declaring) < 2 or name in vars(declaring[0]).get("redeclares", ()):
            continue
        if not declaring[-1].__module__.startswith("algos."):  # a flag of the user's own base class
            continue
        subclasses = cls.__mro__[: cls.__mro__.index(declaring[-2]) + 1]
        methods = {key for subclass in subclasses for key, member in vars(subclass).items() if isfunction(member)}
        if name == "loss_type":
            methods &= {"loss", "reduce"}
        if any(not method.startswith("__") for method in methods):
            defaults |= {flag.name: flag.default for flag in Flag.of_fields(declaring[-1]) if flag.name == name}
    return defaults


def _declaring(cls: type, name: str) -> list[type]:
    """The classes that declare `name`, from `cls` up to the built-in one."""
    return [base for base in cls.__mro__ if name in vars(base) or name in get_annotations(base)]
