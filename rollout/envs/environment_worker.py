"""One episode's instance of the user's environment, with the thread in which all of its methods are called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from rollout.envs.call_thread import CallThread, SharedEventLoop
from rollout.envs.replies import EnvironmentReply, checked_reward, reply_of_step, tool_message
from sharding import UserError, users_traceback

_MALFORMED_CALL = {"function": {"name": "unknown"}}
_CALLING_CODE = (str(Path(__file__).parent), str(Path(inspect.getfile(Future)).parent))


def describe_failure(error: BaseException) -> str:
    """What to tell the user of an `error` in an environment."""
    return str(error) if isinstance(error, UserError) else users_traceback(error, *_CALLING_CODE)


class EnvironmentWorker:
    """Calls an environment and its tools. The methods from `create` on block, and are jobs for `submit`.

    Args:
        factory: What makes the instance, or None if there are only tools.
        event_loop: Where async methods and tools run.

    Attributes:
        instance: The user's object, once it has been made.
        is_abandoned: Whether its episode has failed or was stopped, so that the instance is in no known state.
    """

    def __init__(self, factory: Callable[[], Any] | None, event_loop: SharedEventLoop) -> None:
        self.instance: Any = None
        self.is_abandoned = False
        self._factory = factory
        self._event_loop = event_loop
        self._thread = CallThread(event_loop)
        self._job: Future[Any] | None = None

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        """Start `job` in this worker's thread."""
        self._job = self._thread.submit(job)
        return self._job

    def abandon(self) -> None:
        """Interrupt any job. The thread may stay blocked, so `close` gets a new one, and can then unblock it."""
        self.is_abandoned = True
        if self._job is not None and not self._job.done():
            self._thread.interrupt()
            self._thread = CallThread(self._event_loop)
            self._job = None

    def shut_down(self, calls_close: bool) -> Future[Any] | None:
        """End the thread. If it `calls_close` on the instance first, this returns that call's future."""
        closing = None
        if calls_close and self.instance is not None:
            closing = self.submit(partial(self._thread.call, self.instance.close))
        self._thread.stop()
        return closing

    def create(self) -> Any:
        """The instance, which is made on the first call."""
        if self.instance is None and self._factory is not None:
            self.instance = self._thread.call(self._factory)
        return self.instance

    def reset(self, row: Mapping[str, Any]) -> Any:
        """Call `reset` with those of the columns in `row` that it takes."""
        reset = self.create().reset
        parameters = inspect.signature(reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        keywords = {name: value for name, value in row.items() if takes_all or name in parameters}
        return self._thread.call(partial(reset, **keywords))

    def step(self, text: str) -> EnvironmentReply:
        return reply_of_step(self._thread.call(partial(self.instance.step, text)))

    def get_reward(self) -> float | None:
        return checked_reward(self._thread.call(self.instance.get_reward), "get_reward")

    def call_tools(
        self,
        calls: Sequence[Mapping[str, Any]],
        malformed: Sequence[str],
        functions: Mapping[str, Callable[..., Any]],
        method_names: Collection[str],
    ) -> EnvironmentReply:
        """Answer a turn's `calls` in order, and then each of its `malformed` ones with that error text."""
        tools = {**functions, **{name: getattr(self.instance, name) for name in method_names}}
        messages = []
        errors = len(malformed)
        for call in calls:
            name = call["function"]["name"]
            try:
                if name not in tools:
                    raise ValueError(f"Tool {name} not found.")
                result = self._thread.call(partial(tools[name], **call["function"]["arguments"]))
            except (Exception, SystemExit) as error:  # a tool that runs the model's code may meet an `exit()`
                errors += 1
                result = {"error": str(error) or type(error).__name__}
            messages.append(tool_message(call, result))
        messages += [tool_message(_MALFORMED_CALL, {"error": text}) for text in malformed]
        return EnvironmentReply(messages, tool_errors=errors)
