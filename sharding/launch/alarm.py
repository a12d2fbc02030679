"""Ending every rank when one fails, although the others may be waiting for it in a collective."""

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

from sharding.errors import RankError, RunError, UserError, report

POLL_SECONDS = 0.2
GRACE_SECONDS = 3  # for a rank to come to the error by itself


@dataclass(frozen=True)
class Failure:
    """An error in a form that travels between ranks."""

    rank: int
    text: str
    users_fault: bool

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Failure:
        short = isinstance(error, UserError | RunError | FloatingPointError)
        text = str(error) if short else "".join(traceback.format_exception(error)).strip()
        return cls(rank, text, isinstance(error, UserError))

    def error(self) -> Exception:
        if self.users_fault:
            return UserError(f"Rank {self.rank}: {self.text}")
        return RankError(f"Rank {self.rank} failed first:\n{self.text}")


class Alarm:
    """The first failure goes under `key` in the ranks' store, which a thread in each rank watches."""

    def __init__(self, store: Any, key: str) -> None:
        self._store = store.clone()  # its own connection, as torch's may be blocked
        self._key = key
        self._first: Failure | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="policy-zoo alarm", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def sound(self, failure: Failure) -> Failure:
        """Tell the other ranks, and return the run's first failure, of which this one may be just the echo."""
        self.stop()
        with suppress(dist.DistError):  # the store has gone with the node that failed
            self._first = Failure(*json.loads(self._store.compare_set(self._key, "", json.dumps(astuple(failure)))))
            time.sleep(2 * POLL_SECONDS)  # it may go with this one
        return self._first or failure

    def _watch(self) -> None:
        try:
            while not self._store.check([self._key]):
                if self._stopped.wait(POLL_SECONDS):
                    return
            self._first = Failure(*json.loads(self._store.get(self._key)))
            error = self._first.error()
        except dist.DistError:
            error = RankError("The launch's first node has gone. Its log has the cause.")
        if not self._stopped.wait(GRACE_SECONDS):
            os._exit(report(error))  # no exception reaches a thread that is inside a collective
