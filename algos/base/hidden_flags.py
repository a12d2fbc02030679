"""Keeping a subclass's own flag apart from a built-in flag of the same name that came with a later release.

A subclass that declares `entropy_coef` and adds its own bonus must not get the built-in bonus on top.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, TypeVar

A = TypeVar("A")

# The algorithms' flags that the first release did not have.
_LATER_FLAGS = """
    pass_at pass_reward pass_threshold delta entropy_coef top_entropy_quantile off_policy_mask_threshold
    multi_objective_aggregation use_bias_correction_kl sapo_temperature_pos sapo_temperature_neg vespo_k_pos
    vespo_lambda_pos vespo_k_neg vespo_lambda_neg ld_alpha use_weighting f_divergence_type f_alpha_divergence_coef
    discopop_tau simpo_gamma
"""


def without_own_flags(algorithm: A) -> A:
    """`algorithm`, or a copy in which each later flag that a subclass has taken over has its built-in default."""
    view_class, hidden = _view_of(type(algorithm))  # type: ignore[arg-type]
    if not hidden:
        return algorithm
    view: A = object.__new__(view_class)
    vars(view).update({name: value for name, value in vars(algorithm).items() if name not in hidden})
    return view


@cache
def _view_of(cls: type) -> tuple[type, dict[str, Any]]:
    """A subclass takes a flag over by declaring it again and reading it. Declaring it alone changes its default."""
    hidden = {}
    for name in _LATER_FLAGS.split():
        declaring = [
            base for base in cls.__mro__ if name in vars(base) or name in vars(base).get("__annotations__", ())
        ]
        if len(declaring) < 2:
            continue
        built_in = declaring[-1]
        subclasses = cls.__mro__[: cls.__mro__.index(declaring[-2]) + 1]
        if any(name in code.co_names for subclass in subclasses for code in _code_of(subclass)):
            hidden[name] = getattr(built_in, name, None)
    return (type(cls.__name__, (cls,), hidden) if hidden else cls), hidden


def _code_of(cls: type) -> Iterator[CodeType]:
    """The code of the methods and properties that are written in `cls`, with the functions nested in them."""
    functions = [getattr(member, "fget", member) for member in vars(cls).values()]
    pending = [getattr(getattr(function, "__wrapped__", function), "__code__", None) for function in functions]
    while pending:
        code = pending.pop()
        if isinstance(code, CodeType) and code.co_filename != "<string>":  # as dataclasses' own methods have
            yield code
            pending += code.co_consts
