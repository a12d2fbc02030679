"""Where episodes get their environments from, and where those are closed."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from rollout.envs.awake_clock import AwakeClock
from rollout.envs.call_thread import SharedEventLoop
from rollout.envs.environment_spec import EnvironmentSpec
from rollout.envs.environment_worker import EnvironmentWorker, describe_failure

log = logging.getLogger("policy_zoo")

_SECONDS_TO_CLOSE_ABANDONED = 5.0  # whatever hung may hang again


class _Closing(NamedTuple):
    name: str
    worker: EnvironmentWorker
    future: Future[Any]
    deadline: float


class WorkerPool:
    """Hands out `EnvironmentWorker`s. Instances are closed in the background, while the run trains.

    Args:
        timeout: The seconds that a `close` may take.

    Attributes:
        event_loop: Where all workers run coroutines.
        clock: What times their replies.
    """

    def __init__(self, timeout: float) -> None:
        self.event_loop = SharedEventLoop()
        self.clock = AwakeClock()
        self._timeout = timeout
        self._in_use: dict[EnvironmentWorker, EnvironmentSpec] = {}
        self._idle: defaultdict[EnvironmentSpec, list[EnvironmentWorker]] = defaultdict(list)
        self._closing: list[_Closing] = []
        self._failed_closes = 0

    def acquire(self, spec: EnvironmentSpec) -> EnvironmentWorker:
        idle = self._idle[spec]
        worker = idle.pop() if idle else EnvironmentWorker(spec.factory, self.event_loop)
        self._in_use[worker] = spec
        return worker

    def release(self, worker: EnvironmentWorker) -> None:
        """Close the `worker`'s instance, or keep it for another episode."""
        self.put(worker, self._in_use.pop(worker))

    def release_all(self) -> None:
        for worker in reversed(list(self._in_use)):  # so that they are handed out in the same order again
            self.release(worker)

    def put(self, worker: EnvironmentWorker, spec: EnvironmentSpec) -> None:
        """As `release`, for a `worker` that was made elsewhere."""
        if spec.reuses_instances and not worker.is_abandoned:
            self._idle[spec].append(worker)
            return
        closing = worker.shut_down(spec.has_close)
        if closing is not None:
            seconds = min(self._timeout, _SECONDS_TO_CLOSE_ABANDONED) if worker.is_abandoned else self._timeout
            self._closing.append(_Closing(spec.name, worker, closing, time.monotonic() + seconds))

    def wait_until_closed(self) -> None:
        """Call this before more instances are made, as a server may allow only so many at a time."""
        while self._closing:
            name, worker, future, deadline = self._closing.pop()
            wait([future], max(0.0, deadline - time.monotonic()))
            if not future.done():
                worker.abandon()
                self._warn(name, "It did not return in time.")
                continue
            error = future.exception()
            if error is not None:
                self._warn(name, describe_failure(error))

    def close(self) -> None:
        for worker in self._in_use:
            worker.abandon()
        self.release_all()
        for workers in self._idle.values():
            for worker in workers:
                worker.shut_down(calls_close=False)
        self._idle.clear()
        self.wait_until_closed()
        self.event_loop.close()
        self.clock.close()

    def _warn(self, name: str, reason: str) -> None:
        """Only the 1st, 2nd, 4th, 8th, ... time. The episode is over, and still counts."""
        self._failed_closes += 1
        if self._failed_closes.bit_count() == 1:
            log.warning("%s.close has failed %d time(s). The latest:\n%s", name, self._failed_closes, reason)
