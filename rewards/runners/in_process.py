"""Calling reward functions in this process, and checking what they return."""

from __future__ import annotations

import asyncio
import inspect
import math
import os
import reprlib
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rewards.function_lookup import find_function, reward_traceback
from rewards.inputs import input_format_advice
from rewards.runners.outages import looks_like_outage
from rewards.runners.reward_signature import RewardSignature
from rewards.runners.reward_state import state_owner
from rewards.runners.reward_threads import (
    POLL_SECONDS,
    current_gpu,
    in_thread,
    raise_if_closed,
    raise_if_stopping,
    use_gpu,
)
from rewards.runners.working_folder import WorkingFolder
from sharding import UserError, importing_files_once

Source = str | Callable[..., Any]  # a reward function, or its name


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

    Several threads may call it at once. A plain function runs in the caller's thread, and all async ones on one loop.

    Attributes:
        has_own_folder: Whether a function changed the working directory as it was imported.
        signatures: The signature of each function, in the order of `sources`.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        # A reward's `chdir` must not move the run's relative paths. One at its import still holds during its calls.
        run_folder = Path.cwd()
        folder = run_folder
        self._functions = []
        with importing_files_once():
            for source in sources:
                with chdir(run_folder):
                    function = _call_users_code(find_function, source) if isinstance(source, str) else source
                    self._functions.append(function)
                    if Path.cwd() != run_folder:
                        folder = Path.cwd()
        self.has_own_folder = folder != run_folder
        self._folder = WorkingFolder(folder)
        self.signatures = [RewardSignature.of(function) for function in self._functions]
        self._event_loop = _EventLoopThread()
        self._is_closed = False

    def call(
        self,
        index: int,
        keywords: dict[str, Any],
        settings: dict[str, Any],
        *,
        beside_training: bool = False,
        stopping: threading.Event | None = None,
    ) -> CallOutcome:
        """Call one function. An exception in it becomes the outcome's `failure`, but a malformed result raises.

        Args:
            index: The function's index in `sources`.
            keywords: TRL's keyword arguments, to which this adds `log_metric` and `log_extra`.
            settings: More keyword arguments, which the function gets only if it names them.
            beside_training: Whether training goes on in another thread, whose working directory must stay as it is.
            stopping: Once this is set, an async call is cancelled, and this raises `RunError`.
        """
        raise_if_closed(self._is_closed)
        signature = self.signatures[index]
        count = len(keywords["completions"])
        outcome = CallOutcome(scores=[])

        def log_metric(name: str, value: float) -> None:
            outcome.metrics.append((str(name), float(value)))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            outcome.extras.setdefault(str(column), []).extend(map(_json_scalar, values))

        arguments = signature.arguments(keywords | {"log_metric": log_metric, "log_extra": log_extra}, settings)
        try:
            with self._folder_context(signature, beside_training):
                result = _call_users_code(self._functions[index], **arguments)
                if inspect.isawaitable(result):
                    result = self._event_loop.run(result, stopping)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise_if_closed(self._is_closed)
            if stopping:
                raise_if_stopping(stopping)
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
        """Cancel the async calls, and refuse any further call."""
        self._is_closed = True
        self._event_loop.close()

    def _folder_context(self, signature: RewardSignature, beside_training: bool) -> AbstractContextManager[None]:
        if signature.is_built_in:
            return nullcontext()
        if beside_training and not self.has_own_folder:
            return self._folder.unchanged(signature.name)
        return self._folder.entered()

    def _call_state_method(self, index: int, method: str, *arguments: Any) -> Any:
        try:
            with self._folder.entered():
                return _call_users_code(getattr(state_owner(self._functions[index]), method), *arguments)
        except (Exception, SystemExit) as error:
            name = self.signatures[index].name
            raise UserError(
                f"The {method} of the reward {name} failed. Fix this:\n{reward_traceback(error)}"
            ) from error


class _EventLoopThread:
    """One loop serves the full run, because async clients bind to the loop on which they are first used.

    It has a thread of its own, so that calls can overlap, and because in a notebook the main thread has a loop already.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def run(self, awaitable: Awaitable[Any], stopping: threading.Event | None) -> Any:
        """Block until the loop has the result of `awaitable`, or cancel that once `stopping` is set."""
        gpu = current_gpu()

        async def result() -> Any:
            use_gpu(gpu)
            with _ending_forks():
                return await awaitable

        with self._lock:
            raise_if_closed(self._is_closed)
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                in_thread(self._serve, self._loop)
            future = asyncio.run_coroutine_threadsafe(result(), self._loop)
        while stopping and not future.done():
            wait([future], POLL_SECONDS)
            if stopping.is_set():
                future.cancel()
        return future.result()

    def close(self) -> None:
        """Have the loop cancel its tasks and end."""
        with self._lock:
            if self._loop and not self._is_closed:
                self._loop.call_soon_threadsafe(self._loop.stop)
            self._is_closed = True

    @staticmethod
    def _serve(loop: asyncio.AbstractEventLoop) -> None:
        while True:
            # A task's `sys.exit` leaves the loop. The task has that error too, so its caller gets it.
            with suppress(SystemExit, KeyboardInterrupt):
                _call_users_code(loop.run_forever)
                break
        tasks = asyncio.all_tasks(loop)
        for task in tasks:
            task.cancel()
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks))
        loop.close()


def _call_users_code(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with _ending_forks():
        return function(*arguments, **keywords)


@contextmanager
def _ending_forks() -> Iterator[None]:
    """A context that ends any process that was forked within it, when that process leaves it.

    The copy would otherwise go on as a second worker or trainer: it would answer requests, or write to the logs.
    """
    caller = os.getpid()
    status = 0
    try:
        yield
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
