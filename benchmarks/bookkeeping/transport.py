"""torch.distributed for one rank that runs alone. Messages are really pickled, but go nowhere."""

from __future__ import annotations

import gc
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from sharding import Ranks

# What another rank sends in a collective, given that rank and what this one sends. In an all-to-all, None is nothing.
Answer = Callable[[int, Any], Any]


class Stopwatch:
    """A clock that stands still while the benchmark does the work of the models or of other ranks."""

    def __init__(self) -> None:
        self._stopped_seconds = 0.0

    def now(self) -> float:
        return time.perf_counter() - self._stopped_seconds

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start = time.perf_counter()
        gc.disable()  # a collection is the measured rank's cost
        try:
            yield
        finally:
            gc.enable()
            self._stopped_seconds += time.perf_counter() - start


class _Sent(BaseException):
    """Ends a rehearsal at the message that it was made for."""


def _same(rank: int, own: Any) -> Any:
    return own


def _nothing(rank: int, own: Any) -> None:
    return None


class Transport:
    """Stands in for the other ranks. Unless told otherwise, they gather what this rank does, and exchange nothing.

    Attributes:
        received_bytes: The size of all that they have sent to this rank.
    """

    def __init__(self, ranks: Ranks, stopwatch: Stopwatch) -> None:
        self.ranks = ranks
        self.stopwatch = stopwatch
        self.received_bytes = 0
        self._gathered: Answer = _same
        self._exchanged: Answer = _nothing

    @contextmanager
    def installed(self, rank: int, size: int) -> Iterator[None]:
        """A context in which the process is the rank `rank` of `size`."""
        done = SimpleNamespace(is_completed=lambda: True, wait=lambda: None)
        with (
            patch.multiple(self.ranks, create=True, rank=rank, size=size, _host_group=None),
            patch.multiple(dist, all_gather_object=self._all_gather, all_reduce=lambda *_, **__: done),
            patch("sharding.distributed.ranks.all_to_all_objects", self._all_to_all),
        ):
            yield

    def answering(self, gathered: Answer = _same, exchanged: Answer = _nothing) -> Any:
        """A context in which the others answer all-gathers with `gathered`, and all-to-alls with `exchanged`."""
        return patch.multiple(self, _gathered=gathered, _exchanged=exchanged)

    def answering_as(self, call: Callable[[int], object]) -> Any:
        """A context in which another rank answers the nth all-gather with what `call(rank)` sends in its nth."""
        earlier: list[list[Any]] = []

        def answer(rank: int, own: Any) -> Any:
            return self._rehearse(call, rank, earlier)

        def all_gather(values: list[Any], own: Any, group: object) -> None:
            with self.answering(answer):
                self._all_gather(values, own, group)
            earlier.append(values)

        return patch.object(dist, "all_gather_object", all_gather)

    def _rehearse(self, call: Callable[[int], object], rank: int, earlier: list[list[Any]]) -> Any:
        """Run `call` as the rank `rank`, through the `earlier` all-gathers, and return what it sends in the next."""
        remaining = list(earlier)

        def all_gather(values: list[Any], own: Any, group: object) -> None:
            if not remaining:
                raise _Sent(own)
            values[:] = remaining.pop(0)

        with patch.object(self.ranks, "rank", rank), patch.object(dist, "all_gather_object", all_gather):
            try:
                call(rank)
            except _Sent as sent:
                return sent.args[0]
        raise RuntimeError(f"Rank {rank} makes fewer all-gathers than the measured rank.")

    def _all_gather(self, values: list[Any], own: Any, group: object) -> None:
        own_message = pickle.dumps(own)
        with self.stopwatch.stopped():
            messages = {rank: pickle.dumps(self._gathered(rank, own)) for rank in self._others}
        received = self._receive(messages) | {self.ranks.rank: pickle.loads(own_message)}
        values[:] = [received[rank] for rank in range(self.ranks.size)]

    def _all_to_all(self, values: Mapping[int, Any], group: object) -> dict[int, Any]:
        bytearray().join([pickle.dumps(value, protocol=5) for value in values.values()])
        with self.stopwatch.stopped():
            answers = ((rank, self._exchanged(rank, values.get(rank))) for rank in self._others)
            messages = {rank: pickle.dumps(answer, protocol=5) for rank, answer in answers if answer is not None}
        return self._receive(messages)

    def _receive(self, messages: dict[int, bytes]) -> dict[int, Any]:
        """As in torch, all messages are held until the last is read, and each is copied once."""
        self.received_bytes += sum(map(len, messages.values()))
        return {rank: pickle.loads(bytearray(message)) for rank, message in messages.items()}

    @property
    def _others(self) -> list[int]:
        return [rank for rank in range(self.ranks.size) if rank != self.ranks.rank]
