"""Calling reward functions in a process of their own, which can be killed whatever it is doing.

The trainer and the worker talk over a pipe. The trainer sends its `sys.path`, and then one numbered request at a time:
first the functions, and then a method of `InProcessRunner` with its arguments. A reply repeats its request's number.
It holds the functions' signatures, a `CallOutcome`, a pickled state, or a string, which is a `UserError`'s message.
"""

from __future__ import annotations

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from rewards.runners.in_process import CallOutcome, InProcessRunner, RewardSignature, Source
from rewards.runners.supervisor import fork_worker
from sharding import RunError, UserError, escape_python_output

log = logging.getLogger("policy_zoo")

START_SECONDS = 1800  # for a worker to import the functions, which may load a model
POLL_SECONDS = 0.1  # between checks of whether the run is stopping
_CLEANUP_SECONDS = 10  # for the supervisor to end the worker and its processes
_REMEDY = "Give it by name, or score in the training process with --reward_workers 0."

_LAUNCHER_PREFIXES = ("MASTER_", "ACCELERATE_", "TORCHELASTIC_")
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK")

# The worker is not started with multiprocessing, which would run the user's script again. This library's folder goes
# first on the path, so that a rewards.py of the user's does not shadow this package.
_WORKER_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from rewards.runners.worker_process import serve; serve(*map(int, sys.argv[2:]))"
)


def raise_if_stopping(stopping: threading.Event) -> None:
    """Give scoring up with a `RunError`, if the event `stopping` is set."""
    if stopping.is_set():
        raise RunError("Scoring was given up, as the run is stopping.")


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


class _WrongReply(ConnectionError):
    """A worker's reply is not to the request that is open, so its scores are for other completions."""


class WorkerProcess:
    """An `InProcessRunner` in a child process, with a time limit. After a kill or a crash, the next call restarts it.

    Args:
        sources: The reward functions, or their names.
        timeout: The seconds that one call may take.
        stopping: Once this is set, a call raises `RunError` instead of waiting for the worker.

    Attributes:
        signatures: The signature of each function, in the order of `sources`.
    """

    def __init__(self, sources: Sequence[Source], timeout: float, stopping: threading.Event) -> None:
        try:
            self._pickled_sources = cloudpickle.dumps(list(sources))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise UserError(f"A reward cannot be sent to a worker process: {error}. {_REMEDY}") from error
        self._timeout = timeout
        self._stopping = stopping
        self._folder = os.getcwd()  # a restarted worker has to find the same files
        self._request_numbers = count()
        self._process: subprocess.Popen[bytes] | None = None  # the worker's supervisor
        self._states: dict[int, bytes] = {}  # the last known, pickled, by the function's index
        self.signatures = self._start()

    def call(self, index: int, keywords: dict[str, Any], settings: dict[str, Any]) -> CallOutcome:
        """Run `InProcessRunner.call` in the worker. A timeout or a crash becomes the outcome's `failure`."""
        if self._process is None:
            self._start()
        try:
            return self._request(cloudpickle.dumps(("call", index, keywords, settings)), self._timeout)
        except TimeoutError:
            self.close()
            failure = f"It ran past --reward_timeout of {self._timeout:g} s."
        except _WrongReply:
            self.close()
            failure = "Its process replied to another request."
        except (EOFError, OSError):
            status = self.close(grace=1)
            failure = f"Its process ended with status {status}."
        except (RunError, KeyboardInterrupt):
            self.close()  # it is still busy with this call, whose reply nobody will read
            raise
        return CallOutcome([None] * len(keywords["completions"]), failure, timed_out=True)

    def state_dict(self, index: int) -> Any:
        """The state of the function at `index`. If the worker is gone, it is the last known, for the next one."""
        if self._process is not None:
            try:
                # A run that is stopping needs this answer for its checkpoint.
                self._states[index] = self._request(pickle.dumps(("state_dict", index)), self._timeout, stops=False)
            except (EOFError, OSError) as error:
                self.close()
                name = self.signatures[index].name
                raise RunError(f"The reward {name} hung or ended its process in state_dict. Fix it.") from error
        return pickle.loads(self._states[index])

    def load_state_dict(self, index: int, state: Any) -> None:
        """Give the function at `index` its `state`."""
        self._states[index] = cloudpickle.dumps(state)
        if self._process is not None:
            try:
                self._send_state(index)
            except (EOFError, OSError) as error:
                self.close()
                name = self.signatures[index].name
                raise RunError(f"The reward {name} hung or ended its process in load_state_dict. Fix it.") from error

    def close(self, grace: float = 0) -> int | None:
        """Kill the worker and all that it has started, after `grace` seconds for it to exit by itself.

        Returns its exit status, or None if no worker was running.
        """
        process = self._process
        if process is None:
            return None
        self._process = None
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with suppress(subprocess.TimeoutExpired):
            process.communicate(b"stop", _CLEANUP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):  # in case the supervisor itself was killed
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def _start(self) -> list[RewardSignature]:
        """Start a worker, and wait until it has loaded the functions."""
        self._pipe, workers_end = Pipe()
        library_folder = Path(__file__).parents[2]
        arguments = [library_folder, os.getpid(), workers_end.fileno()]
        with workers_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER_PROGRAM, *map(str, arguments)],
                stdin=subprocess.PIPE,
                cwd=self._folder,
                pass_fds=[workers_end.fileno()],
                start_new_session=True,  # so that it outlasts a signal to the trainer's process group
                env=_worker_environment(),
            )
        try:
            self._pipe.send(sys.path)
            signatures = self._request(self._pickled_sources, START_SECONDS)
            for index in self._states:
                self._send_state(index)
                log.warning("The reward %s was restarted with its state of the last step.", signatures[index].name)
            return signatures
        except (EOFError, OSError) as error:
            status = self.close(grace=1)
            raise UserError(f"The rewards' process ended with {status} as it loaded them. {_REMEDY}") from error
        except BaseException:
            self.close()
            raise

    def _send_state(self, index: int) -> None:
        state = pickle.loads(self._states[index])
        self._request(cloudpickle.dumps(("load_state_dict", index, state)), START_SECONDS)

    def _request(self, message: bytes, seconds: float, stops: bool = True) -> Any:
        """Send a pickled `message`, and return the worker's answer or raise `TimeoutError` after `seconds`.

        Unless `stops` is False, it gives up once the run is stopping.
        """
        number = next(self._request_numbers)
        self._pipe.send((number, message))
        deadline = time.monotonic() + seconds
        while not self._pipe.poll(min(seconds, POLL_SECONDS)):
            if stops:
                raise_if_stopping(self._stopping)
            if time.monotonic() >= deadline:
                raise TimeoutError
        answered, answer = self._pipe.recv()
        if answered != number:
            raise _WrongReply
        if isinstance(answer, str):
            raise UserError(answer)
        return answer


def _answer(runner: InProcessRunner, method: str, index: int, *arguments: Any) -> Any:
    result = getattr(runner, method)(index, *arguments)
    if method != "state_dict":
        return result
    try:
        return cloudpickle.dumps(result)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        name = runner.signatures[index].name
        raise UserError(f"The state of the reward {name} cannot be saved: {error}. Return only plain data.") from error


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

    runner = None
    with suppress(EOFError, ConnectionError):
        sys.path[:] = pipe.recv()
        while True:
            number, message = pipe.recv()
            answer: object
            try:
                if runner is None:
                    runner = InProcessRunner(pickle.loads(message))
                    answer = runner.signatures
                else:
                    answer = _answer(runner, *pickle.loads(message))
            except UserError as error:
                answer = str(error)
            pipe.send((number, answer))
