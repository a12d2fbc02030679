"""What the user's class and functions offer an episode, as read from their signatures."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sharding import UserError, first_line

Tool = Callable[..., Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class EnvironmentSpec:
    """One kind of episode: an `--environment`, one `--environment_factory`, or neither, with any `--tools`.

    Attributes:
        name: The class's name, under which its reward is logged.
        factory: What makes an instance, or None if there are only tools.
        required_columns: The parameters of `reset` that have no default.
        has_step: Whether `step` answers the turns that call no tool. If not, such a turn is the last.
        has_get_reward: Whether `get_reward` scores the finished episode, as in TRL.
        has_close: Whether an instance has to be closed.
        functions: The tools that are functions, by name.
        method_names: The tools that are methods of the instance.
        schemas: The JSON schemas of all tools.
    """

    name: str = ""
    factory: Callable[[], Any] | None = None
    required_columns: Sequence[str] = ()
    has_step: bool = False
    has_get_reward: bool = False
    has_close: bool = False
    functions: dict[str, Tool] = field(default_factory=dict)
    method_names: Sequence[str] = ()
    schemas: list[dict[str, Any]] = field(default_factory=list)

    @property
    def gives_reward(self) -> bool:
        return self.has_step or self.has_get_reward

    @property
    def reuses_instances(self) -> bool:
        """TRL makes an instance once and resets it often, so its environments may be slow to make."""
        return self.factory is not None and not self.has_step and not self.has_close


def tools_spec(tools: Sequence[Tool]) -> EnvironmentSpec:
    """Episodes with these `tools`, and no environment."""
    schemas = _schemas(tools)
    return EnvironmentSpec(functions=_by_name(tools), schemas=schemas)


def step_spec(factory: Callable[[], Any], cls: type, tools: Sequence[Tool]) -> EnvironmentSpec:
    """Episodes with an `--environment`, whose `factory` makes a `cls`."""
    for method in ("reset", "step"):
        if not callable(getattr(cls, method, None)):
            raise UserError(
                f"--environment {cls.__name__} has no method `{method}`. Define reset(**row) and step(text). "
                "A class whose methods are tools, as in TRL, is an --environment_factory."
            )
    schemas = _schemas(tools)
    return EnvironmentSpec(
        name=cls.__name__,
        factory=factory,
        required_columns=_required_parameters(cls, "reset"),
        has_step=True,
        has_close=_has_close(cls),
        functions=_by_name(tools),
        schemas=schemas,
    )


def factory_spec(factory: Callable[[], Any], instance: Any, tools: Sequence[Tool]) -> EnvironmentSpec:
    """Episodes with one of TRL's environments, whose `factory` has made `instance`. Its public methods are tools."""
    cls = type(instance)
    if not callable(getattr(cls, "reset", None)):
        raise UserError(f"--environment_factory makes a {cls.__name__}, which has no method `reset`. Define one.")
    not_tools = ("reset", "get_reward", "close") if _has_close(cls) else ("reset", "get_reward")
    members = inspect.getmembers(cls, inspect.isfunction)
    method_names = [name for name, _ in members if not name.startswith("_") and name not in not_tools]
    schemas = _schemas([*tools, *(getattr(instance, name) for name in method_names)])
    return EnvironmentSpec(
        name=cls.__name__,
        factory=factory,
        required_columns=_required_parameters(cls, "reset"),
        has_get_reward=callable(getattr(cls, "get_reward", None)),
        has_close=_has_close(cls),
        functions=_by_name(tools),
        method_names=method_names,
        schemas=schemas,
    )


def _has_close(cls: type) -> bool:
    """A `close` that needs arguments, such as the name of a door, is a tool."""
    return callable(getattr(cls, "close", None)) and not _required_parameters(cls, "close")


def _required_parameters(cls: type, method: str) -> list[str]:
    parameters = list(inspect.signature(getattr(cls, method)).parameters.values())
    if inspect.isfunction(inspect.getattr_static(cls, method)):
        parameters = parameters[1:]  # self
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    return [item.name for item in named if item.default is item.empty]


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    return {tool.__name__: tool for tool in tools}


def _schemas(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    schemas = [_schema(tool) for tool in tools]
    for name, count in Counter(tool.__name__ for tool in tools).items():
        if count > 1:
            raise UserError(f"{count} tools are called {name}, so the model cannot tell them apart. Rename one.")
    return schemas


def _schema(tool: Tool) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    if not inspect.isroutine(tool):
        raise UserError(f"A tool must be a function or a method, not {tool!r}. Wrap it in a function with a docstring.")
    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' own errors have no narrower base
        raise UserError(
            f"The tool {tool.__name__} cannot be described to the model: {first_line(error).rstrip('.')}. "
            "Give it a type hint for each parameter, and a docstring with each one under `Args:`."
        ) from error
