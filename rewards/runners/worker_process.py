"""Calling reward functions in a process of their own, which can be killed whatever it is doing."""

from __future__ import annotations

import logging
import os
import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from rewards.runners.in_process import CallOutcome, Source
from rewards.runners.reward_signature import RewardSignature
from rewards.runners.reward_threads import raise_if_closed, raise_if_stopping
from rewards.runners.worker_connection import WorkerConnection, WrongReply
from sharding import RunError, UserError

log = logging.getLogger("policy_zoo")

START_SECONDS = 1800  # for a worker to import the functions, which may load a model
_REMEDY = "Give it by name, or score in the training process with --reward_workers 0."


class WorkerProcess:
    """An `InProcessRunner` in a child process, with a time limit. After a kill or a crash, the next call restarts it.

    Several threads may call it at once, but only one of them a plain function, as waiting counts towards the limit.

    Args:
        pickled_sources: The reward functions, or their names.
        folder: The working directory, in which a restarted worker finds the same files.
        timeout: The seconds that one call may take.
        stopping: Once this is set, a call raises `RunError` instead of waiting for the worker.

    Attributes:
        signatures: The signature of each function, once the worker has started.
    """

    def __init__(self, pickled_sources: bytes, folder: str, timeout: float, stopping: threading.Event) -> None:
        self.signatures: list[RewardSignature] = []
        self._pickled_sources = pickled_sources
        self._folder = folder
        self._timeout = timeout
        self._stopping = stopping
        self._connection: WorkerConnection | None = None
        self._states: dict[int, bytes] = {}  # the last known, pickled, by the function's index
        self._gate = _CallGate()
        self._start_lock = threading.Lock()
        self._is_closed = False

    @classmethod
    def start(cls, sources: Sequence[Source], timeout: float, stopping: threading.Event) -> Self:
        """A worker that has loaded the functions in `sources`."""
        try:
            pickled_sources = cloudpickle.dumps(list(sources))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise UserError(f"A reward cannot be sent to a worker process: {error}. {_REMEDY}") from error
        worker = cls(pickled_sources, os.getcwd(), timeout, stopping)
        worker._connected()
        return worker

    def another(self) -> WorkerProcess:
        """A further worker with the same functions, which its first call starts."""
        return WorkerProcess(self._pickled_sources, self._folder, self._timeout, self._stopping)

    def call(
        self, index: int, keywords: dict[str, Any], settings: dict[str, Any], *, repeats: bool = True
    ) -> CallOutcome:
        """Run `InProcessRunner.call` in the worker. A timeout or a crash becomes the outcome's `failure`.

        Either ends all calls in the worker, and any of those may have caused it. So unless `repeats` is False, a call
        that was not alone is repeated with the worker to itself.
        """
        message = cloudpickle.dumps(("call", index, keywords, settings))
        count = len(keywords["completions"])
        with self._gate.admitted(alone=False) as admission:
            outcome = self._call_once(message, count)
        if outcome.timed_out and admission.had_company and repeats:
            with self._gate.admitted(alone=True):
                return self._call_once(message, count)
        return outcome

    def state_dict(self, index: int) -> Any:
        """The state of the function at `index`. If the worker is gone, it is the last known, for the next one."""
        with self._gate.admitted(alone=True):
            if self._connection and not self._connection.is_closed:
                # A run that is stopping needs this answer for its checkpoint.
                message = pickle.dumps(("state_dict", index))
                with self._state_method(self._connection, index, "state_dict"):
                    self._states[index] = self._connection.request(message, self._timeout, stopping=None)
        return pickle.loads(self._states[index])

    def load_state_dict(self, index: int, state: Any) -> None:
        """Give the function at `index` its `state`."""
        with self._gate.admitted(alone=True):
            self._states[index] = cloudpickle.dumps(state)
            if self._connection and not self._connection.is_closed:
                with self._state_method(self._connection, index, "load_state_dict"):
                    self._send_state(self._connection, index)

    def close(self) -> None:
        """End the worker for good, with all that it has started. It gets a second to exit by itself."""
        self._is_closed = True
        if self._connection:
            self._connection.close(grace=1)

    def _call_once(self, message: bytes, count: int) -> CallOutcome:
        raise_if_stopping(self._stopping)
        connection = self._connected()
        try:
            return connection.request(message, self._timeout, self._stopping)
        except TimeoutError:
            connection.close()
            failure = f"It ran past --reward_timeout of {self._timeout:g} s."
        except WrongReply:
            connection.close()
            failure = "Its process replied to another request."
        except (EOFError, OSError):
            failure = f"Its process ended with status {connection.close(grace=1)}."
        except (RunError, KeyboardInterrupt):
            connection.close()  # it is still busy with this call, whose reply nobody will read
            raise
        raise_if_closed(self._is_closed)
        raise_if_stopping(self._stopping)  # another call may have ended the worker for that reason
        return CallOutcome([None] * count, failure, timed_out=True)

    @contextmanager
    def _state_method(self, connection: WorkerConnection, index: int, method: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            connection.close()
            name = self.signatures[index].name
            raise RunError(f"The reward {name} hung or ended its process in {method}. Fix it.") from error

    def _connected(self) -> WorkerConnection:
        """The worker that is running, or else a new one, once it has loaded the functions."""
        with self._start_lock:
            raise_if_closed(self._is_closed)
            if self._connection and not self._connection.is_closed:
                return self._connection
            if self._connection:
                self._connection.close()  # it waits for a thread that is still ending the old one
            connection = WorkerConnection(self._folder)
            self._connection = connection
            try:
                raise_if_closed(self._is_closed)  # `close` may have just missed it
                self.signatures = connection.request(self._pickled_sources, START_SECONDS, self._stopping)
                for index in self._states:
                    self._send_state(connection, index)
                    name = self.signatures[index].name
                    log.warning("The reward %s was restarted with its state of the last step.", name)
            except (EOFError, OSError) as error:
                status = connection.close(grace=1)
                raise UserError(f"The rewards' process ended with {status} as it loaded them. {_REMEDY}") from error
            except BaseException:
                connection.close()
                raise
            return connection

    def _send_state(self, connection: WorkerConnection, index: int) -> None:
        state = pickle.loads(self._states[index])
        connection.request(cloudpickle.dumps(("load_state_dict", index, state)), START_SECONDS, self._stopping)


@dataclass(eq=False)
class _Admission:
    had_company: bool = False


class _CallGate:
    """Lets calls into a worker together, or one alone. Those that want to be alone go first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[_Admission] = []
        self._wanting_to_be_alone = 0  # waiting or inside

    @contextmanager
    def admitted(self, alone: bool) -> Iterator[_Admission]:
        admission = _Admission()
        try:
            with self._changed:
                if alone:
                    self._wanting_to_be_alone += 1
                self._changed.wait_for(lambda: not (self._inside if alone else self._wanting_to_be_alone))
                if self._inside:  # if there are more, they have had company already
                    admission.had_company = self._inside[0].had_company = True
                self._inside.append(admission)
            yield admission
        finally:
            with self._changed:
                if alone:
                    self._wanting_to_be_alone -= 1
                if admission in self._inside:
                    self._inside.remove(admission)
                self._changed.notify_all()
