"""Lending a runner to one caller of plain functions at a time, and starting more of them as batches overlap."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rewards.runners.in_process import InProcessRunner
from rewards.runners.reward_threads import raise_if_closed
from rewards.runners.worker_process import WorkerProcess

log = logging.getLogger("policy_zoo")

Runner = InProcessRunner | WorkerProcess

_PATIENCE_SECONDS = 0.25  # for a busy worker, as starting another takes longer than that


class RunnerCopies:
    """The `first` runner of some functions, and further workers with the same ones, up to `limit` in all."""

    def __init__(self, first: Runner, limit: int = 1) -> None:
        self.first = first
        self._limit = limit
        self._all = [first]
        self._idle = [first]
        self._changed = threading.Condition()
        self._is_closed = False

    @contextmanager
    def leased(self) -> Iterator[Runner]:
        """A context with a runner that nobody else has."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle, _PATIENCE_SECONDS)
            raise_if_closed(self._is_closed)
            if not self._idle and len(self._all) < self._limit:
                self._add_worker()
            self._changed.wait_for(lambda: self._idle)
            runner = min(self._idle, key=self._all.index)
            self._idle.remove(runner)
        try:
            yield runner
        finally:
            with self._changed:
                self._idle.append(runner)
                self._changed.notify_all()

    def close(self) -> None:
        """End all the runners."""
        with self._changed:
            self._is_closed = True
        for runner in self._all:
            runner.close()

    def _add_worker(self) -> None:
        assert isinstance(self.first, WorkerProcess)
        self._all.append(self.first.another())
        self._idle.append(self._all[-1])
        names = ", ".join(signature.name for signature in self.first.signatures)
        log.info("Starting copy %d of the worker for %s, so that batches overlap.", len(self._all), names)
