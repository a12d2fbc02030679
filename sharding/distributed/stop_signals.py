"""SIGTERM and Ctrl-C, acted on only at a point where all ranks can stop together, and the run can be saved."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from sharding.distributed.ranks import Ranks

log = logging.getLogger("policy_zoo")

T = TypeVar("T")

_REPEAT_SECONDS = 2  # a launcher passes on a signal that its ranks may have had already


class Stopped(KeyboardInterrupt):
    """The run ends on the signal `number`. Unless `saves` is False, it writes a checkpoint first."""

    def __init__(self, number: int, saves: bool = True) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number
        self.saves = saves


class StopSignals:
    """Within `deferred`, a signal is only noted. Raising at a random point could leave the weights half updated.

    The watchdog of `ranks` passes it on to the other ranks. Work that a rank does by itself, such as sampling, looks at
    `received` and ends early. All ranks then meet in `check`, which raises in all of them.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._number = 0
        self._received_at = 0.0
        self._pid = os.getpid()
        self._stopping: threading.Event | None = None  # None outside `deferred`

    @property
    def received(self) -> int:
        """The number of the first signal that this rank knows of, or 0. Reading it costs nothing."""
        return self._number if self._stopping else 0

    @contextmanager
    def deferred(self, stopping: threading.Event) -> Iterator[None]:
        """A context in which a signal sets `received`, and the event `stopping` for whatever is waiting."""
        self._number = 0
        self._stopping = stopping
        try:
            with ExitStack() as cleanup:
                if threading.current_thread() is threading.main_thread():
                    for number in (signal.SIGINT, signal.SIGTERM):
                        previous_handler = signal.signal(number, self._handle)
                        cleanup.callback(signal.signal, number, previous_handler or signal.SIG_DFL)
                yield
        finally:
            self._stopping = None

    def note(self, number: int) -> None:
        """Take note that this rank or another has had the signal `number`."""
        stopping = self._stopping
        if stopping is None or self._number:
            return
        self._received_at = time.monotonic()
        self._number = number
        stopping.set()
        log.warning("Saving as soon as possible. Ctrl-C in a moment quits without it.")

    def check(self) -> None:
        """Raise `Stopped` in all ranks if any has had a signal. Every rank calls it at once."""
        self._stop_if_any(self.received)

    def checking(self, microbatches: Iterable[T], lockstep: bool) -> Iterator[T]:
        """Yield `microbatches`, but after a signal raise `Stopped` in all ranks in place of the next one.

        With `lockstep`, a pass involves every rank, so they agree before each. Otherwise they may have different
        numbers of micro-batches, and agree once, at the end.
        """
        stopped_by = 0
        for microbatch in microbatches:
            if lockstep:
                self.check()
            elif self.received:
                stopped_by = self.received
                break
            yield microbatch
        if not lockstep:
            self._stop_if_any(stopped_by)

    def _stop_if_any(self, own_number: int) -> None:
        number = self._ranks.max_byte(own_number)
        if number:
            self.note(number)
            raise self._ranks.shared(Stopped(number))

    def _handle(self, number: int, _: Any) -> None:
        if os.getpid() != self._pid:  # a forked process has inherited this handler, and is meant to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self._number:
            self.note(number)
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_SECONDS:
            raise Stopped(number, saves=False)
