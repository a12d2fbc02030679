"""Reward functions in a process of their own, which can be killed whatever it is doing."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from rewards.functions import Functions, Outcome, Signature, Source
from sharding import RunError, UserError

START_SECONDS = 1800  # for the imports, which may load a model
_IN_PROCESS = "Give it by name, or score in the training process with --reward_workers 0."
# Not by multiprocessing, which would run the user's script again. Our packages come before the user's own rewards.py.
_BOOT = "import sys; sys.path.insert(0, sys.argv[1]); from rewards.worker import serve; serve(int(sys.argv[2]))"


def _environment() -> dict[str, str]:
    """A worker is no rank, and sees only its rank's GPU."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("MASTER_", "ACCELERATE_", "TORCHELASTIC_"))}
    *_, index = (variables.pop(name, None) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"))
    if index is not None:
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = index if visible is None else "".join(visible.split(",")[int(index) :][:1])
    return variables


class Worker:
    """`Functions` with a time limit. After a kill or a crash, the next call starts a new process."""

    def __init__(self, sources: Sequence[Source], timeout: float, stopping: threading.Event) -> None:
        try:
            self._sources = cloudpickle.dumps(list(sources))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise UserError(f"A reward cannot be sent to a worker process: {error}. {_IN_PROCESS}") from error
        self._timeout, self._stopping = timeout, stopping
        self._process: subprocess.Popen[bytes] | None = None
        self.signatures = self._start()

    def call(self, index: int, keywords: dict[str, Any], settings: dict[str, Any]) -> Outcome:
        if self._process is None:
            self._start()
        nothing: list[float | None] = [None] * len(keywords["completions"])
        try:
            return self._ask(cloudpickle.dumps((index, keywords, settings)), self._timeout)
        except TimeoutError:
            self.close()
            return Outcome(nothing, f"It ran past --reward_timeout of {self._timeout:g} s.", timed_out=True)
        except (EOFError, OSError):
            return Outcome(nothing, f"Its process ended with status {self.close()}.", timed_out=True)

    def close(self, grace: float = 0) -> int | None:
        """End the process, and all that it has started."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def _start(self) -> list[Signature]:
        self._pipe, theirs = Pipe()
        command = [sys.executable, "-u", "-c", _BOOT, str(Path(__file__).parents[1]), str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=_environment(),
            )
        try:
            self._pipe.send(sys.path)
            return self._ask(self._sources, START_SECONDS)
        except (EOFError, OSError) as error:
            raise UserError(
                f"The rewards' process ended with {self.close()} as it loaded them. {_IN_PROCESS}"
            ) from error
        except BaseException:
            self.close()
            raise

    def _ask(self, message: bytes, seconds: float) -> Any:
        self._pipe.send_bytes(message)
        deadline = time.monotonic() + seconds
        while not self._pipe.poll(min(seconds, 0.5)):
            if self._stopping.is_set():
                raise RunError("Scoring was given up, as the run is stopping.")
            if time.monotonic() >= deadline:
                raise TimeoutError
        if isinstance(answer := self._pipe.recv(), str):
            raise UserError(answer)
        return answer


def serve(descriptor: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: a hung function must not outlive the trainer
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to all, and the trainer first ends its step
    pipe, functions = Connection(descriptor), None
    os.set_inheritable(descriptor, False)
    sys.path[:], sys.argv[1:] = pipe.recv(), []
    with suppress(EOFError, ConnectionError):
        while True:
            message = pipe.recv()
            try:
                if functions is None:
                    functions = Functions(message)
                    pipe.send(functions.signatures)
                else:
                    pipe.send(functions.call(*message))
            except UserError as error:
                pipe.send(str(error))
