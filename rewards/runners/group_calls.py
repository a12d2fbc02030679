"""Calling a per-group function on each row as it comes.

Only first attempts are made at once. What fails is retried after the last row has come, in the order of the rows, as
the rows of a failed batch are. So the batch has one wait for a function that is down, and not one for each group.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Sequence

from rewards.runners.function_calls import FunctionCalls
from rewards.runners.in_process import CallOutcome
from rewards.runners.reward_threads import in_thread

_MAX_ASYNC_CALLS = 1024  # each has a thread that waits for it


class GroupCalls:
    """Makes the per-group `calls` for one batch in the background, in threads that use this `gpu`.

    A lane makes one call at a time. A plain function has a lane for each worker, and an async one has many.
    """

    def __init__(self, calls: FunctionCalls, gpu: int | None) -> None:
        self._calls = calls
        self._gpu = gpu
        self._shard_count = len(calls.function.shards)
        self._is_async = calls.function.signature.is_async
        self._caller = calls.function.callers[0]  # for all workers, as chance decides which of them has had a row
        self._max_rows = calls.context.rows_per_call or _MAX_ASYNC_CALLS
        lanes = min(self._max_rows, _MAX_ASYNC_CALLS) if self._is_async else self._shard_count
        self._idle_lanes = deque(range(lanes))
        self._busy_lanes = 0
        self._lanes_after_failure: set[int] = set()
        self._waiting: deque[int] = deque()
        self._failed: dict[int, CallOutcome] = {}
        self._changed = threading.Condition()

    def add(self, index: int) -> None:
        """Call the function on the row at `index` as soon as a lane is free."""
        with self._changed:
            self._waiting.append(index)
            if not self._idle_lanes or self._calls.error:
                return
            lane = self._idle_lanes.popleft()
            self._busy_lanes += 1
        in_thread(self._run_lane, lane, gpu=self._gpu)

    def wait(self) -> None:
        """Block until no first attempt is running."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy_lanes)

    def retry_the_rest(self) -> None:
        """Once all rows are added, score those whose first attempt has failed or was never made."""
        self.wait()
        if self._calls.error or not self._failed:
            return
        failed = self._failed[min(self._failed)]

        def retry_shard(shard: int, indices: Sequence[int]) -> None:
            self._calls.retry(self._caller, self._calls.runner_for(shard), indices, failed, early=True)

        try:
            self._calls.in_shards(self._calls.unscored, retry_shard)
        except Exception as error:
            self._calls.error = error

    def _run_lane(self, lane: int) -> None:
        runner = self._calls.runner_for(lane % self._shard_count)
        try:
            while indices := self._take(lane):
                # Repeating async calls one by one would cost a function that hangs its time limit for each.
                outcome = self._calls.attempt(self._caller, runner, indices, early=True, repeats=not self._is_async)
                if not outcome.failure:
                    self._lanes_after_failure.discard(lane)
                    continue
                self._failed[indices[0]] = outcome
                if outcome.timed_out or outcome.is_outage or lane in self._lanes_after_failure:
                    return  # the lane stays closed, as each further row might take as long to fail
                self._lanes_after_failure.add(lane)
        except BaseException as error:
            self._calls.error = self._calls.error or error
        finally:
            with self._changed:
                self._busy_lanes -= 1
                self._changed.notify_all()

    def _take(self, lane: int) -> list[int]:
        """The rows for this `lane`'s next call. With none, the lane is idle again."""
        with self._changed:
            if not self._waiting or self._calls.error:
                self._idle_lanes.append(lane)
                return []
            indices = [self._waiting.popleft()]
            if not self._calls.function.signature.is_built_in:
                return indices
            # A built-in reward scores each completion by itself, so rows with the same columns can share a call.
            rows = self._calls.rows
            most = min(self._max_rows, math.ceil((1 + len(self._waiting)) / self._shard_count))
            while len(indices) < most and rows[self._waiting[0]].columns.keys() == rows[indices[0]].columns.keys():
                indices.append(self._waiting.popleft())
            return indices
