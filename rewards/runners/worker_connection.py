"""One worker process from its start to its end, and the requests that are open in it.

The trainer and the worker talk over a pipe. The trainer sends its `sys.path`, and then numbered requests: first the
functions, and then methods of `InProcessRunner` with their arguments. Replies come in any order, and each repeats its
request's number. It holds the functions' signatures, a `CallOutcome`, a pickled state, or a string, which is a
`UserError`'s message.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from rewards.runners.reward_threads import POLL_SECONDS, in_thread, raise_if_stopping
from sharding import UserError

_CLEANUP_SECONDS = 10  # for the supervisor to end the worker and its processes

_LAUNCHER_PREFIXES = ("MASTER_", "ACCELERATE_", "TORCHELASTIC_")
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK")

# The worker is not started with multiprocessing, which would run the user's script again. This library's folder goes
# first on the path, so that a rewards.py of the user's does not shadow this package.
_WORKER_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from rewards.runners.worker_main import serve; serve(*map(int, sys.argv[2:]))"
)


def _worker_environment() -> dict[str, str]:
    """This process's environment, changed so that the worker is not taken for a rank and sees only this rank's GPU."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in _RANK_VARIABLES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    local_rank = os.environ.get("LOCAL_RANK")
    if local_rank is None:
        return variables
    if "CUDA_VISIBLE_DEVICES" in variables:
        devices = variables["CUDA_VISIBLE_DEVICES"].split(",")
        index = int(local_rank)
        variables["CUDA_VISIBLE_DEVICES"] = devices[index] if index < len(devices) else ""
    else:
        variables["CUDA_VISIBLE_DEVICES"] = local_rank
    return variables


class WrongReply(ConnectionError):
    """A worker's reply is to no request that is open, so none of its replies can be trusted."""


class WorkerConnection:
    """Starts a worker in `folder`. Any number of threads may have a request open in it."""

    def __init__(self, folder: str) -> None:
        self._pipe, workers_end = Pipe()
        library_folder = Path(__file__).parents[2]
        arguments = [library_folder, os.getpid(), workers_end.fileno()]
        with workers_end:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER_PROGRAM, *map(str, arguments)],
                stdin=subprocess.PIPE,
                cwd=folder,
                pass_fds=[workers_end.fileno()],
                start_new_session=True,  # so that it outlasts a signal to the trainer's process group
                env=_worker_environment(),
            )
        self.is_closed = False
        self._numbers = count()
        self._open: dict[int, Future[Any]] = {}
        self._has_ended = False  # no more replies will come
        self._open_lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._close_lock = threading.Lock()
        self._reader = in_thread(self._read_replies)
        with suppress(OSError):  # the first request finds a worker that has died already
            self._pipe.send(sys.path)

    def request(self, message: bytes, seconds: float, stopping: threading.Event | None) -> Any:
        """Send a pickled `message`, and return the worker's answer or raise `TimeoutError` after `seconds`.

        It raises `EOFError` or `OSError` if the worker ends first, and gives up once any event `stopping` is set.
        """
        reply: Future[Any] = Future()
        with self._open_lock:
            if self._has_ended:
                raise EOFError
            number = next(self._numbers)
            self._open[number] = reply
        with self._send_lock:
            self._pipe.send((number, message))
        deadline = time.monotonic() + seconds
        while not wait([reply], min(seconds, POLL_SECONDS)).done:
            if stopping is not None:
                raise_if_stopping(stopping)
            if time.monotonic() >= deadline:
                raise TimeoutError
        answer = reply.result()
        if isinstance(answer, str):
            raise UserError(answer)
        return answer

    def close(self, grace: float = 0) -> int:
        """Kill the worker and all that it has started, after `grace` seconds for it to exit. Returns its status."""
        with self._close_lock:
            if not self.is_closed:
                self.is_closed = True
                self._close_pipe()
                with suppress(subprocess.TimeoutExpired):
                    self._supervisor.wait(grace)
                with suppress(subprocess.TimeoutExpired):
                    self._supervisor.communicate(b"stop", _CLEANUP_SECONDS)
                with suppress(ProcessLookupError, PermissionError):  # in case the supervisor itself was killed
                    os.killpg(self._supervisor.pid, signal.SIGKILL)
            return self._supervisor.wait()

    def _close_pipe(self) -> None:
        # Only a shutdown wakes the threads that read or write. They have to be gone before the descriptor is reused.
        with suppress(OSError), socket.fromfd(self._pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
        wait([self._reader])
        with self._send_lock:
            self._pipe.close()

    def _read_replies(self) -> None:
        try:
            while True:
                number, answer = self._pipe.recv()
                with self._open_lock:
                    reply = self._open.pop(number, None)
                if reply is None:
                    raise WrongReply
                reply.set_result(answer)
        except Exception as error:
            with self._open_lock:
                self._has_ended = True
                for reply in self._open.values():
                    reply.set_exception(error)
