"""The program of a worker process, which answers the requests of a `WorkerConnection`."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cloudpickle

from rewards.runners.in_process import InProcessRunner
from rewards.runners.reward_threads import in_thread
from rewards.runners.supervisor import fork_worker
from sharding import UserError, escape_python_output


def serve(trainer: int, descriptor: int) -> None:
    """The worker's main loop. It answers the process `trainer` on the pipe with this `descriptor` until that closes."""
    fork_worker(trainer, descriptor)
    escape_python_output()  # a function's warnings go straight to the terminal
    pipe = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=pipe.close)
    # A job scheduler sends SIGTERM to every process, and the trainer needs this one to finish its step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # A reward's own processes must not inherit that, as `Pool.terminate` would wait for them forever.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    del sys.argv[1:]  # the user's code may parse the command line

    with suppress(EOFError, ConnectionError):
        sys.path[:] = pipe.recv()
        number, sources = pipe.recv()
        try:
            runner = InProcessRunner(pickle.loads(sources))
        except UserError as error:
            pipe.send((number, str(error)))
            return
        pipe.send((number, runner.signatures))
        _RequestServer(pipe, runner).run()


class _RequestServer:
    """Async calls run side by side. All else takes turns in the main thread, where a function can use signals."""

    def __init__(self, pipe: Connection, runner: InProcessRunner) -> None:
        self._pipe = pipe
        self._runner = runner
        self._send_lock = threading.Lock()
        self._for_main_thread: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def run(self) -> None:
        """Answer requests until the pipe closes."""
        reader = in_thread(self._read_requests)
        for work in iter(self._for_main_thread.get, None):
            work()
        reader.result()

    def _read_requests(self) -> None:
        try:
            while True:
                number, message = self._pipe.recv()
                method, index, *arguments = pickle.loads(message)
                reply = partial(self._reply, number, method, index, *arguments)
                if method == "call" and self._runner.signatures[index].is_async:
                    in_thread(_or_exit, reply)
                else:
                    self._for_main_thread.put(reply)
        finally:
            self._for_main_thread.put(None)

    def _reply(self, number: int, *request: Any) -> None:
        try:
            answer = _answer(self._runner, *request)
        except UserError as error:
            answer = str(error)
        with self._send_lock:
            self._pipe.send((number, answer))


def _or_exit(work: Callable[[], None]) -> None:
    """An error ends the process, as it would in the main thread, so that the trainer does not wait for a reply."""
    try:
        with suppress(ConnectionError):
            work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _answer(runner: InProcessRunner, method: str, index: int, *arguments: Any) -> Any:
    result = getattr(runner, method)(index, *arguments)
    if method != "state_dict":
        return result
    try:
        return cloudpickle.dumps(result)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        name = runner.signatures[index].name
        raise UserError(f"The state of the reward {name} cannot be saved: {error}. Return only plain data.") from error
