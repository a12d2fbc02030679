"""Calling reward functions in this process, and checking what they return."""

from __future__ import annotations

import asyncio
import inspect
import math
import reprlib
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewards.answers import accuracy, exact_match
from rewards.names import find_function, users_traceback
from sharding import UserError

Source = str | Callable[..., Any]


@dataclass(frozen=True)
class Signature:
    name: str
    named: frozenset[str]
    required: frozenset[str]
    takes_all: bool
    needs_gold: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Signature:
        inner = getattr(function, "func", function)  # functools.partial
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        return cls(
            name=getattr(inner, "__name__", type(inner).__name__),
            named=frozenset(p.name for p in named),
            required=frozenset(p.name for p in named if p.default is p.empty),
            takes_all=any(p.kind is p.VAR_KEYWORD for p in parameters),
            needs_gold=inner in (accuracy, exact_match),
        )

    def column_for(self, parameter: str, columns: Collection[str]) -> str | None:
        """The column of this name, or else the one that differs only in case or by spaces for underscores."""
        alike = [name for name in columns if "_".join(name.lower().split()) == parameter.lower()]
        return parameter if parameter in columns else alike[0] if len(alike) == 1 else None


@dataclass
class Outcome:
    """What one call gave. With a `failure`, its scores are all None."""

    scores: list[float | None]
    failure: str | None = None
    timed_out: bool = False
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)


class Functions:
    """Each gets the keywords that it names, and all but `settings` if it takes `**kwargs`."""

    def __init__(self, sources: Sequence[Source]) -> None:
        files: dict[Path, Any] = {}
        self._functions = [find_function(source, files) if isinstance(source, str) else source for source in sources]
        self.signatures = [Signature.of(function) for function in self._functions]
        self._event_loop: asyncio.AbstractEventLoop | None = None

    def call(self, index: int, keywords: dict[str, Any], settings: dict[str, Any]) -> Outcome:
        signature, count = self.signatures[index], len(keywords["completions"])
        outcome = Outcome([])
        offered = keywords | {
            "log_metric": lambda name, value: outcome.metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: outcome.extras.setdefault(str(column), []).extend(map(_plain, values)),
        }
        arguments = dict(offered) if signature.takes_all else {}
        for name in signature.named:
            if (column := signature.column_for(name, offered)) is not None:
                arguments[name] = offered[column]
            elif name in settings:
                arguments[name] = settings[name]
        try:
            result = self._functions[index](**arguments)
            if inspect.isawaitable(result):
                result = self._await(result)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            return Outcome([None] * count, users_traceback(error))
        outcome.scores = _checked(signature.name, result, count)
        if wrong := [column for column, values in outcome.extras.items() if len(values) != count]:
            raise UserError(
                f"The reward {signature.name} must give log_extra({wrong[0]!r}) a value for each completion."
            )
        return outcome

    def close(self) -> None:
        if self._event_loop and not self._event_loop.is_running():
            self._event_loop.close()

    def _await(self, result: Any) -> Any:
        """On one loop for the whole run, as clients bind to it. In a thread, as a notebook already runs one."""
        self._event_loop = self._event_loop or asyncio.new_event_loop()
        with ThreadPoolExecutor(1) as thread:
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():  # a new thread starts on GPU 0
                thread.submit(torch.cuda.set_device, torch.cuda.current_device())
            return thread.submit(self._event_loop.run_until_complete, result).result()


def _plain(value: Any) -> Any:
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _checked(name: str, result: Any, count: int) -> list[float | None]:
    def fault(problem: str) -> UserError:
        return UserError(
            f"The reward {name} returned {reprlib.repr(result)}: {problem}. "
            f"It must return a list with a finite number or None for each of the {count} completions."
        )

    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise fault("that is not a list")
    if len(values) != count:
        raise fault(f"that is {len(values)} values")
    for value in values:
        try:
            is_number = value is None or not math.isinf(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            is_number = False
        if not is_number:
            raise fault(f"{reprlib.repr(value)} is not a finite number")
    return [None if value is None or math.isnan(value) else float(value) for value in values]
