"""Finding the object that holds a reward's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def has_state(owner: Any) -> bool:
    """Whether `owner` has `state_dict` and `load_state_dict`. Those that a torch module inherits do not count."""
    methods = [getattr(owner, name, None) for name in ("state_dict", "load_state_dict")]
    is_inherited = getattr(methods[0], "__module__", None) == "torch.nn.modules.module"
    return all(map(callable, methods)) and not is_inherited and not isinstance(owner, type)


def state_owner(function: Callable[..., Any]) -> Any:
    """The reward `function`, or the object that it is a method of, whichever has a state. Otherwise None."""
    unwrapped = getattr(function, "func", function)  # the function inside a functools.partial
    return next(filter(has_state, [function, unwrapped, getattr(unwrapped, "__self__", None)]), None)
