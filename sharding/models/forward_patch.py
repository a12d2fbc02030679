"""Replacing a module's `forward` for a while. No other file assigns or deletes a `forward`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, Self


@dataclass(frozen=True, eq=False)
class ForwardPatch:
    """A patch that `patched_forward` has applied. As a context manager, it is undone on exit.

    Attributes:
        module: The patched module.
        previous: The `forward` that the instance had before, or None if it used its class's.
    """

    module: Any
    previous: Callable[..., Any] | None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Give the module back the `forward` that it had before. Undo the patches of one module newest first."""
        if self.previous is None:
            del self.module.forward
        else:
            self.module.forward = self.previous


def patched_forward(module: Any, forward: Callable[..., Any]) -> ForwardPatch:
    """Make `module` call `forward`, from now until the returned patch is undone.

    The module's hooks still run, which matters because a Sharder gathers weights in them.

    Args:
        module: The module to patch. Other instances of its class are not affected.
        forward: Called with the module's inputs. For a patch that outlives a `with` block, pass a bound method,
            `MethodType(function, module)`. `copy.deepcopy` rebinds that to the copy, whereas a closure would go on
            calling the original module.
    """
    patch = ForwardPatch(module, previous=vars(module).get("forward"))
    module.forward = forward
    return patch


def wrapped_forward(module: Any, wrapper: Callable[..., Any]) -> ForwardPatch:
    """Patch `module` to call `wrapper(module, forward, *inputs)`, where `forward` is the one that it has now."""
    inner = module.forward
    is_method = getattr(inner, "__self__", None) is module
    function = inner.__func__ if is_method else inner

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        # It is bound anew, so that a deep copy of the module calls its own. `torch.compile` cannot trace a MethodType.
        return wrapper(module, partial(function, module) if is_method else function, *args, **kwargs)

    return patched_forward(module, MethodType(forward, module))


def is_patched(module: Any) -> bool:
    """Whether this instance has a `forward` of its own, from us or from another library."""
    return "forward" in vars(module)
