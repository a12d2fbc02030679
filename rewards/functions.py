"""Finding a reward function by name, calling it, and checking what it returns."""

from __future__ import annotations

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import math
import reprlib
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rewards.answers import accuracy
from sharding import UserError

BUILT_IN: dict[str, Callable[..., Any]] = {"accuracy": accuracy}


def _import_file(path: Path) -> Any:
    # Under a name of its own, since the file may well be called rewards.py.
    name = "_reward_file_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {str(path)!r}. Check --reward_funcs.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find(name: str) -> Callable[..., Any]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    forms = f"A reward is a built-in name ({', '.join(BUILT_IN)}), file.py:function or module.function."
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if source.endswith(".py"):
        module = _import_file(Path(source))
    elif all(part.isidentifier() for part in source.split(".")) and attribute != "py":
        try:
            module = importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise UserError(f"Cannot import the reward {name!r}: {error}. {forms}") from error
    else:
        raise UserError(f"Unknown reward {name!r}. {forms}")
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f"{source} has no function {attribute!r}. Check --reward_funcs.")
    return function


def name_for_config(function: Callable[..., Any]) -> str | None:
    """The `--reward_funcs` value that finds `function` again, if there is one."""
    name, module = getattr(function, "__name__", ""), sys.modules.get(getattr(function, "__module__", ""))
    if BUILT_IN.get(name) is function:
        return name
    if module is None or getattr(module, name, None) is not function:
        return None
    if module.__name__ == "__main__":  # importing the training script could run it again
        return None
    if module.__package__:
        return f"{module.__name__}.{name}"
    file = getattr(module, "__file__", None) or ""
    return f"{Path(file).resolve()}:{name}" if file.endswith(".py") else None


class RewardFunction:
    """One function. It gets the keywords that it names, or all of them if it takes `**kwargs`."""

    def __init__(self, source: str | Callable[..., Any]) -> None:
        self.function = _find(source) if isinstance(source, str) else source
        if not callable(self.function) or hasattr(self.function, "state_dict"):
            raise UserError(f"A reward must be a function or the name of one, not a {type(source).__name__}.")
        named = getattr(self.function, "func", self.function)  # functools.partial
        self.name: str = getattr(named, "__name__", type(named).__name__)
        parameters = inspect.signature(self.function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._event_loop: asyncio.AbstractEventLoop | None = None

    def check(self, keywords: Collection[str]) -> None:
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in keywords:
                raise UserError(
                    f"The reward {self.name} needs {name!r}, which is not among the keywords that this data gives: "
                    f"{', '.join(sorted(keywords))}. Rename the parameter or the column."
                )

    def __call__(self, keywords: dict[str, list[Any]]) -> list[float | None]:
        count = len(keywords["completions"])
        result = self.function(**{k: list(v) for k, v in keywords.items() if self._takes_all or k in self._named})
        if inspect.isawaitable(result):
            # One loop for the whole run, as clients bind to it. In a thread, as a notebook already runs one.
            self._event_loop = self._event_loop or asyncio.new_event_loop()
            with ThreadPoolExecutor(1) as thread:
                result = thread.submit(self._event_loop.run_until_complete, result).result()
        return self._checked(result, count)

    def close(self) -> None:
        if self._event_loop:
            self._event_loop.close()

    def _checked(self, result: Any, count: int) -> list[float | None]:
        def fault(problem: str) -> UserError:
            return UserError(
                f"The reward {self.name} returned {reprlib.repr(result)}: {problem}. "
                f"It must return a list with a finite number or None for each of the {count} completions."
            )

        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            raise fault("that is not a list")
        if len(values) != count:
            raise fault(f"that is {len(values)} values")
        for value in values:
            if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
                raise fault(f"{reprlib.repr(value)} is not a finite number")
        return [None if value is None or math.isnan(value) else float(value) for value in values]
