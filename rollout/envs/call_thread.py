"""Running the user's code, sync or async, away from the thread that samples."""

from __future__ import annotations

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

_SECONDS_TO_ANSWER = 0.5
_SECONDS_TO_CLEAN_UP = 5.0


class CallInterrupted(BaseException):
    """Raised in a call that has run out of time. The user's `except Exception` does not catch it."""


class SharedEventLoop:
    """The one event loop of all episodes, so that they can share an async client. It starts on first use."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def schedule(self, awaitable: Awaitable[Any]) -> Future[Future[Any]]:
        """Start on `awaitable`. The outer future can be cancelled, and the inner one has the result or the error."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=_run_until_stopped, args=[self._loop], daemon=True)
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(_outcome_of(awaitable), self._loop)

    def is_blocked(self) -> bool:
        """Whether a coroutine is keeping the loop from all others."""
        if self._loop is None:
            return False
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        return not answered.wait(_SECONDS_TO_ANSWER)

    def close(self) -> None:
        """Stop the loop. Cancelled coroutines get a few seconds for their `finally` blocks."""
        with self._lock:
            if self._loop is None or self._thread is None:
                return
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None
        self._thread.join(_SECONDS_TO_CLEAN_UP)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        if not task.cancelling():  # a second cancellation would interrupt its clean-up
            task.cancel()
    loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


async def _outcome_of(awaitable: Awaitable[Any]) -> Future[Any]:
    outcome: Future[Any] = Future()
    try:
        outcome.set_result(await awaitable)
    except BaseException as error:  # a SystemExit would otherwise end the loop, for all episodes
        outcome.set_exception(error)
    return outcome


class CallThread:
    """A thread that runs jobs in order. It is a daemon, unlike an executor's, so a hung job cannot block the exit.

    Args:
        event_loop: Where `call` runs coroutines.
    """

    def __init__(self, event_loop: SharedEventLoop) -> None:
        self._event_loop = event_loop
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # for the three below
        self._is_busy = False
        self._is_interrupted = False
        self._awaited: Future[Any] | None = None

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        """Run `job` in the thread, which starts with the first one."""
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_jobs, name="episode", daemon=True)
            self._thread.start()
        return future

    def call(self, function: Callable[[], Any]) -> Any:
        """From within a job, call `function`. If it is async, wait for its result."""
        result = function()
        if not inspect.isawaitable(result):
            return result
        scheduled = self._event_loop.schedule(result)
        with self._lock:
            self._awaited = scheduled
        try:
            return scheduled.result().result()
        finally:
            self._awaited = None
            if self._is_interrupted:
                scheduled.cancel()
                raise CallInterrupted

    def stop(self) -> None:
        """End the thread after the jobs that it has."""
        self._jobs.put(None)

    def interrupt(self) -> None:
        """End the thread and its present job. A job that is blocked outside Python ends only when that call returns."""
        self.stop()
        with self._lock:
            self._is_interrupted = True
            awaited = self._awaited
            if awaited is not None:
                awaited.cancel()
            elif self._is_busy and self._thread is not None:
                # An endless loop would otherwise compete with the trainer for the GIL, for the rest of the run.
                thread_id = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(CallInterrupted))

    def _run_jobs(self) -> None:
        with suppress(CallInterrupted):
            for job, future in iter(self._jobs.get, None):
                self._set_busy(True)
                try:
                    future.set_result(job())
                except BaseException as error:
                    if not future.done():
                        future.set_exception(error)
                self._set_busy(False)

    def _set_busy(self, is_busy: bool) -> None:
        with self._lock:
            self._is_busy = is_busy
            if self._is_interrupted:
                raise CallInterrupted
