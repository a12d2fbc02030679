"""Calling reward functions in this process, and checking what they return."""

from __future__ import annotations

import asyncio
import inspect
import math
import os
import reprlib
import sys
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewards.builtin.reward_names import BUILT_IN, NEEDS_GOLD, READS_SOLUTION
from rewards.builtin.trl_rewards import solution_columns
from rewards.function_lookup import find_function, reward_traceback
from rewards.inputs import input_format_advice
from rewards.runners.outages import looks_like_outage
from rewards.runners.reward_state import state_owner
from sharding import UserError, importing_files_once

Source = str | Callable[..., Any]  # a reward function, or its name
# The keyword arguments that a reward function can ask for, whatever columns the data has.
_ALWAYS_GIVEN = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"})


@dataclass(frozen=True)
class RewardSignature:
    """A reward function's name and parameters, in a form that a worker process can send back.

    Attributes:
        name: The function's name, or its class's name if it is a callable object.
        named: Its parameters, without `*args` and `**kwargs`.
        required: Those of `named` that have no default.
        takes_kwargs: Whether it has `**kwargs`.
        is_built_in: Whether it is one of the built-in rewards.
        needs_gold: Whether it is a built-in reward that needs a gold answer in every row.
        reads_solution: Whether it is a built-in reward that finds the gold as TRL's do.
        has_state: Whether it has `state_dict` and `load_state_dict`, or is a method of an object that has.
    """

    name: str
    named: frozenset[str]
    required: frozenset[str]
    takes_kwargs: bool
    is_built_in: bool
    needs_gold: bool
    reads_solution: bool
    has_state: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> RewardSignature:
        """The signature of `function`."""
        unwrapped = getattr(function, "func", function)  # the function inside a functools.partial
        parameters = inspect.signature(function).parameters.values()
        variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        named = [parameter for parameter in parameters if parameter.kind not in variadic]
        return cls(
            name=getattr(unwrapped, "__name__", type(unwrapped).__name__),
            named=frozenset(parameter.name for parameter in named),
            required=frozenset(parameter.name for parameter in named if parameter.default is parameter.empty),
            has_state=state_owner(function) is not None,
            takes_kwargs=any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
            is_built_in=unwrapped in BUILT_IN.values(),
            needs_gold=unwrapped in NEEDS_GOLD,
            reads_solution=unwrapped in READS_SOLUTION,
        )

    def column_for(self, parameter: str, columns: Collection[str]) -> str | None:
        """Which of `columns` supplies `parameter`, or None.

        It is the column of that name, or else the only one that differs from it just in case or by spaces for
        underscores: `gold_answer` finds `Gold Answer`.
        """
        if parameter in columns:
            return parameter
        similar = [column for column in columns if "_".join(column.lower().split()) == parameter.lower()]
        return similar[0] if len(similar) == 1 else None

    def check_columns(self, name: str, columns: Collection[str], settings: Collection[str]) -> None:
        """Raise `UserError` if the reward `name` needs something that neither `columns` nor `settings` give."""
        given = _ALWAYS_GIVEN | (set(columns) - {"prompt"})
        for parameter in sorted(self.required.difference(settings)):
            if self.column_for(parameter, given) is None:
                raise UserError(
                    f"The reward {name} needs {parameter!r}, which is not among the keywords that this data gives: "
                    f"{', '.join(sorted(given))}. Rename the parameter or the column, or give --reward_kwargs."
                )
        if self.reads_solution and not solution_columns(columns):
            raise UserError(f"The reward {name} needs a column `solution` or `answer`. Name one with --answer_column.")

    def arguments(self, keywords: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        """What to call the function with: the `keywords` and `settings` that it names. `**kwargs` gets all keywords."""
        arguments = dict(keywords) if self.takes_kwargs else {}
        for parameter in self.named:
            column = self.column_for(parameter, keywords)
            if column is not None:
                arguments[parameter] = keywords[column]
            elif parameter in settings:
                arguments[parameter] = settings[parameter]
        return arguments


@dataclass
class CallOutcome:
    """The result of one call of a reward function.

    Attributes:
        scores: The score of each completion, or None where it has none. After a failure they are all None.
        failure: Why the call failed, such as its traceback. None if it worked.
        timed_out: Whether the call cost a worker process, by running out of time or by crashing it.
        is_outage: Whether its exception says that a service is busy or out of reach.
        metrics: Each (name, value) that the function passed to `log_metric`.
        extras: The values that it passed to `log_extra`, by column.
    """

    scores: list[float | None]
    failure: str | None = None
    timed_out: bool = False
    is_outage: bool = False
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)


class InProcessRunner:
    """Loads the reward functions in `sources`, and calls them in this process with no time limit.

    Attributes:
        signatures: The signature of each function, in the order of `sources`.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        # A reward's `chdir` must not move the run's relative paths. One at its import still holds during its calls.
        run_folder = Path.cwd()
        self._folder = run_folder
        self._functions = []
        with importing_files_once():
            for source in sources:
                with chdir(run_folder):
                    function = _call_users_code(find_function, source) if isinstance(source, str) else source
                    self._functions.append(function)
                    if Path.cwd() != run_folder:
                        self._folder = Path.cwd()
        self.signatures = [RewardSignature.of(function) for function in self._functions]
        self._event_loop: asyncio.AbstractEventLoop | None = None

    def call(self, index: int, keywords: dict[str, Any], settings: dict[str, Any]) -> CallOutcome:
        """Call one function. An exception in it becomes the outcome's `failure`, but a malformed result raises.

        Args:
            index: The function's index in `sources`.
            keywords: TRL's keyword arguments, to which this adds `log_metric` and `log_extra`.
            settings: More keyword arguments, which the function gets only if it names them.
        """
        signature = self.signatures[index]
        count = len(keywords["completions"])
        outcome = CallOutcome(scores=[])

        def log_metric(name: str, value: float) -> None:
            outcome.metrics.append((str(name), float(value)))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            outcome.extras.setdefault(str(column), []).extend(map(_json_scalar, values))

        arguments = signature.arguments(keywords | {"log_metric": log_metric, "log_extra": log_extra}, settings)
        try:
            with chdir(self._folder):
                result = _call_users_code(self._functions[index], **arguments)
                if inspect.isawaitable(result):
                    result = self._await(result)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            failure = reward_traceback(error) + input_format_advice(error, keywords["completions"])
            return CallOutcome([None] * count, failure=failure, is_outage=looks_like_outage(error))

        outcome.scores = _validated_scores(signature.name, result, count)
        for column, values in outcome.extras.items():
            if len(values) != count:
                raise UserError(
                    f"The reward {signature.name} must give log_extra({column!r}) a value for each completion."
                )
        return outcome

    def state_dict(self, index: int) -> Any:
        """The state of the function at `index`, which has to have one."""
        return self._call_state_method(index, "state_dict")

    def load_state_dict(self, index: int, state: Any) -> None:
        """Give the function at `index` its `state`."""
        self._call_state_method(index, "load_state_dict", state)

    def close(self) -> None:
        """Close the event loop of the async functions, if there is one."""
        if self._event_loop and not self._event_loop.is_running():
            self._event_loop.close()

    def _call_state_method(self, index: int, method: str, *arguments: Any) -> Any:
        try:
            with chdir(self._folder):
                return _call_users_code(getattr(state_owner(self._functions[index]), method), *arguments)
        except (Exception, SystemExit) as error:
            name = self.signatures[index].name
            raise UserError(
                f"The {method} of the reward {name} failed. Fix this:\n{reward_traceback(error)}"
            ) from error

    def _await(self, result: Awaitable[Any]) -> Any:
        # One loop serves the full run, because async clients bind to the loop on which they are first used.
        if self._event_loop is None:
            self._event_loop = asyncio.new_event_loop()
        # It runs in another thread, because in a notebook this thread already runs a loop.
        with ThreadPoolExecutor(1) as thread:
            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():  # a new thread starts on GPU 0
                thread.submit(torch.cuda.set_device, torch.cuda.current_device())
            return thread.submit(_call_users_code, self._event_loop.run_until_complete, result).result()


def _call_users_code(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call `function`, and end any process that it has forked when that process leaves the call.

    The copy would otherwise go on as a second worker or trainer: it would answer requests, or write to the logs.
    """
    caller = os.getpid()
    status = 0
    try:
        return function(*arguments, **keywords)
    except BaseException as error:
        if os.getpid() != caller:
            status = _report_exit(error)
        raise
    finally:
        if os.getpid() != caller:
            os._exit(status)


def _report_exit(error: BaseException) -> int:
    """Do as Python does for a program that `error` ends: print it unless it is a plain exit, and give the status."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    traceback.print_exception(error)
    return 1


def _json_scalar(value: Any) -> Any:
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _is_score(value: Any) -> bool:
    """Whether it is None, NaN or a finite number of any type, such as a bool or a tensor with one element."""
    try:
        return value is None or not math.isinf(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _validated_scores(name: str, result: Any, count: int) -> list[float | None]:
    """The `result` of the reward `name` as `count` floats, with None for NaN."""

    def bad_result(problem: str) -> UserError:
        return UserError(
            f"The reward {name} returned {reprlib.repr(result)}: {problem}. "
            f"It must return a list with a finite number or None for each of the {count} completions."
        )

    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise bad_result("that is not a list")
    if len(values) != count:
        raise bad_result(f"that is {len(values)} values")
    for value in values:
        if not _is_score(value):
            raise bad_result(f"{reprlib.repr(value)} is not a finite number")
    return [None if value is None or math.isnan(value) else float(value) for value in values]
