"""Telling every rank that one has failed or had a signal, although the others may be busy or in a collective."""

from __future__ import annotations

import json
import os
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

import torch.distributed as dist

from sharding.distributed.stop_signals import StopSignals
from sharding.errors import RankError, RunError, UserError, report_error

POLL_SECONDS = 0.2
GRACE_SECONDS = 3  # how long a rank gets to raise an error by itself before its watchdog ends the process


@dataclass(frozen=True)
class RankFailure:
    """An exception in a form that can be sent to other ranks.

    Attributes:
        rank: The rank that raised it.
        text: Its message if it is an expected kind of error, and otherwise its traceback.
        is_user_error: Whether it is a `UserError`.
    """

    rank: int
    text: str
    is_user_error: bool

    @classmethod
    def of(cls, error: BaseException, rank: int) -> RankFailure:
        """Describe `error`, which was raised in `rank`."""
        is_expected = isinstance(error, UserError | RunError | FloatingPointError)
        text = str(error) if is_expected else "".join(traceback.format_exception(error)).strip()
        return cls(rank, text, isinstance(error, UserError))

    @classmethod
    def from_json(cls, encoded: str | bytes) -> RankFailure:
        """The inverse of `to_json`."""
        return cls(*json.loads(encoded))

    def to_json(self) -> str:
        """The fields as a JSON list."""
        return json.dumps(astuple(self))

    def to_exception(self) -> Exception:
        """The exception for another rank to raise."""
        if self.is_user_error:
            return UserError(f"Rank {self.rank}: {self.text}")
        return RankError(f"Rank {self.rank} failed first:\n{self.text}")


class FailureWatchdog:
    """A thread in each rank that ends the process once another rank has reported a failure. It passes on signals too.

    Args:
        store: torch.distributed's key-value store, which all ranks share.
        key: The key under which the run's first failure is stored.
        signals: This rank's, which are kept in step with the other ranks'.
    """

    def __init__(self, store: Any, key: str, signals: StopSignals) -> None:
        self._store = store.clone()  # a connection of its own, as torch's may be blocked
        self._key = key
        self._signals = signals
        self._first_failure: RankFailure | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="policy-zoo watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop watching, and wait for the thread to end."""
        self._stopped.set()
        self._thread.join()

    def report(self, failure: RankFailure) -> RankFailure:
        """Tell the other ranks of `failure`, and return the run's first failure, which may have caused this one."""
        self.stop()
        with suppress(dist.DistError):  # the store was on the node that failed, and is gone
            stored = self._store.compare_set(self._key, "", failure.to_json())  # an earlier failure is not replaced
            self._first_failure = RankFailure.from_json(stored)
            time.sleep(2 * POLL_SECONDS)  # the store may end with this process, so let the other ranks read it first
        return self._first_failure or failure

    def _share_signal(self) -> None:
        """Publish a signal that this rank has had, or else take over one that another rank has published."""
        key = f"{self._key}/signal"
        is_published = self._store.check([key])
        received = self._signals.received
        if received and not is_published:
            self._store.set(key, str(received))
        elif is_published and not received:
            self._signals.note(int(self._store.get(key)))

    def _watch(self) -> None:
        try:
            while not self._store.check([self._key]):
                if self._stopped.wait(POLL_SECONDS):
                    return
                self._share_signal()
            self._first_failure = RankFailure.from_json(self._store.get(self._key))
            error = self._first_failure.to_exception()
        except dist.DistError:
            error = RankError("The launch's first node no longer answers. Its log has the cause.")
        if not self._stopped.wait(GRACE_SECONDS):
            os._exit(report_error(error))  # no exception can reach a main thread that is inside a collective
