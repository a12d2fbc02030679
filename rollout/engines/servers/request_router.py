"""Spreading one rank's requests over the servers, and moving them when a server is lost."""

from __future__ import annotations

import heapq
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from queue import Empty, SimpleQueue

from rollout.engines.sample_requests import SampleRequest
from rollout.engines.servers.inference_server import InferenceServer
from rollout.engines.servers.server_client import RequestRefused, ServerLost
from rollout.engines.servers.server_pool import weights_lost
from rollout.engines.servers.server_roster import ServerRoster
from rollout.groups import Completion
from sharding import RunError
from sharding.daemon_threads import in_background

ROSTER_SECONDS = 1.0  # between two looks at the roster


@dataclass(order=True)
class _Task:
    key: int
    group: int = field(compare=False)
    request: SampleRequest = field(compare=False)
    lost_on: list[str] = field(default_factory=list, compare=False)  # the URLs of servers that were lost with it


class _Lane:
    """This rank's requests to one server, for as long as that holds the weights `version`."""

    def __init__(self, server: InferenceServer, version: str) -> None:
        self.server = server
        self.version = version
        self.waiting: list[_Task] = []  # a heap
        self.running: dict[int, _Task] = {}  # by key
        self._lock = threading.Lock()
        self._verified_at = -1.0  # when the last successful look at the server's version began
        self._loss: ServerLost | None = None

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    def sample(self, request: SampleRequest) -> Completion:
        """A completion from the right weights. Raises ServerLost if the server cannot give one."""
        try:
            completion, version = self.server.sample(request)
        except ServerLost:
            raise
        except RunError as error:
            self._verify()  # a restarted server refuses the adapter's name
            if not isinstance(error, RequestRefused):  # as when it is shutting down, and cuts its samples short
                raise ServerLost(f"{self.server.client.title} has failed a request. {error}") from error
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise ServerLost(str(error)) from error
            raise  # the fault is the request's, so no other server would take it
        if version is None:
            self._verify()
        elif version != self.version:
            raise weights_lost(self.server)
        return completion

    def close(self) -> None:
        self.server.close()
        if self.running:
            self.server.abort()

    def _verify(self) -> None:
        """Raise ServerLost unless the server still shows the version. Replies that arrive together share one look."""
        replied_at = time.monotonic()
        with self._lock:
            if self._loss is None and self._verified_at <= replied_at:
                self._look_at_version()
            if self._loss is not None:
                raise ServerLost(str(self._loss))

    def _look_at_version(self) -> None:
        asked_at = time.monotonic()
        try:
            if self.server.weight_version() != self.version:
                raise weights_lost(self.server)
        except RunError as error:
            self._loss = ServerLost(str(error))
        else:
            self._verified_at = asked_at


class RequestRouter:
    """Runs requests on the live servers, and returns only completions that come from the current weights.

    A group goes to the server with the fewest requests once that has room, and its later requests follow it there, for
    the prefix cache. Only a lost server's groups move. One thread uses a router, for one batch.

    Args:
        roster: Which servers are live.
        connect: Makes a connection to the server at a URL.
        slots: The most requests that one server has from this router at a time.
        rank: This rank. Among equally loaded servers each rank prefers another, as it cannot see the others' load.
    """

    def __init__(self, roster: ServerRoster, connect: Callable[[str], InferenceServer], slots: int, rank: int) -> None:
        self._roster = roster
        self._connect = connect
        self._slots = slots
        first = rank % len(roster.urls)
        self._urls = roster.urls[first:] + roster.urls[:first]
        self._lanes: dict[str, _Lane] = {}  # by URL
        self._homes: dict[int, _Lane] = {}  # by group
        self._homeless: dict[int, list[_Task]] = {}  # by group
        self._replies: SimpleQueue[tuple[_Lane, _Task, Future[Completion]]] = SimpleQueue()
        self._next_look = 0.0
        self._last_attempts: dict[str, int] | None = None  # while no server is live: when to give each up

    @property
    def is_busy(self) -> bool:
        """Whether a request has been added whose completion has not been returned."""
        return bool(self._homeless) or any(lane.load for lane in self._lanes.values())

    def add(self, key: int, group: int, request: SampleRequest) -> None:
        """Queue a `request` of `group`. Its completion comes under `key`, and lower keys are started first."""
        self._queue(_Task(key, group, request))

    def poll(self, wait: float) -> dict[int, Completion]:
        """Start what there is room for, and return the completions that arrive within `wait` seconds, by key.

        Raises RunError if no server is left, or if a server refuses a request.
        """
        if time.monotonic() >= self._next_look:
            self._follow_roster()
        self._start_tasks()
        completions = {}
        for lane, task, reply in self._take_replies(wait):
            if self._lanes.get(lane.server.url) is not lane:
                continue  # its task has moved
            try:
                completions[task.key] = reply.result()
            except ServerLost as error:
                self._roster.report_loss(lane.version, str(error))
                self._remove(lane)
            else:
                del lane.running[task.key]
        self._start_tasks()  # so that the servers work while the caller does
        return completions

    def close(self) -> None:
        """Abort the requests that are still running."""
        for call in [in_background(lane.close) for lane in self._lanes.values()]:
            call.result()

    def _queue(self, task: _Task) -> None:
        if task.group in self._homes:
            heapq.heappush(self._homes[task.group].waiting, task)
        else:
            self._homeless.setdefault(task.group, []).append(task)

    def _start_tasks(self) -> None:
        lanes = [self._lanes[url] for url in self._urls if url in self._lanes]
        while lanes and self._homeless:
            group = min(self._homeless)
            # A server that keeps failing and coming back always has room, and must not get the same group again.
            avoided = {url for task in self._homeless[group] for url in task.lost_on}
            lane = min(lanes, key=lambda lane: (lane.server.url in avoided, lane.load))
            if lane.load >= self._slots:
                break
            self._homes[group] = lane
            for task in self._homeless.pop(group):
                self._queue(task)
        for lane in lanes:
            while lane.waiting and len(lane.running) < self._slots:
                self._start(lane, heapq.heappop(lane.waiting))

    def _start(self, lane: _Lane, task: _Task) -> None:
        lane.running[task.key] = task
        reply = in_background(lane.sample, task.request)
        reply.add_done_callback(lambda reply: self._replies.put((lane, task, reply)))

    def _take_replies(self, wait: float) -> list[tuple[_Lane, _Task, Future[Completion]]]:
        try:
            replies = [self._replies.get(timeout=wait)]
        except Empty:
            return []
        return replies + [self._replies.get() for _ in range(self._replies.qsize())]

    def _follow_roster(self) -> None:
        self._next_look = time.monotonic() + ROSTER_SECONDS
        versions = self._roster.live_versions()
        for url, lane in list(self._lanes.items()):
            if versions.get(url) != lane.version:
                self._remove(lane)
        for url in versions.keys() - self._lanes.keys():
            self._lanes[url] = _Lane(self._connect(url), versions[url])
        if self._lanes or not self.is_busy:
            self._last_attempts = None
        else:
            self._require_hope()

    def _require_hope(self) -> None:
        """Raise RunError once rank 0 has tried anew to bring each server back. One attempt may have begun earlier."""
        attempts = {url: self._roster.status(url).attempts for url in self._urls}
        if self._last_attempts is None or any(attempts[url] + 2 < self._last_attempts[url] for url in self._urls):
            self._last_attempts = {url: count + 2 for url, count in attempts.items()}
        if all(attempts[url] >= self._last_attempts[url] for url in self._urls):
            raise RunError(self._roster.describe_losses())

    def _remove(self, lane: _Lane) -> None:
        """Stop using a lost server, and queue its requests for the others."""
        del self._lanes[lane.server.url]
        in_background(lane.close)
        self._homes = {group: home for group, home in self._homes.items() if home is not lane}
        for task in lane.running.values():
            task.lost_on.append(lane.server.url)
            if len(task.lost_on) > len(self._urls) + 1:  # it may be what kills them
                raise RunError(
                    f"One request has lost its server {len(task.lost_on)} times, so it is not sent again. The last "
                    f"time: {self._roster.loss(lane.version) or weights_lost(lane.server)}"
                )
        for task in (*lane.running.values(), *lane.waiting):
            self._queue(task)
