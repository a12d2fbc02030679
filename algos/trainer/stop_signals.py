"""SIGTERM and Ctrl-C, acted on only at a point where the run can be saved."""

from __future__ import annotations

import logging
import signal
import threading
import time
from contextlib import ExitStack
from typing import Any, Self

from sharding import PreparedModel

log = logging.getLogger("policy_zoo")

_REPEAT_SECONDS = 2  # a launcher passes on a signal that its ranks may have had already


class Stopped(KeyboardInterrupt):
    """The run ends on the signal `number`. Unless `saves` is False, it writes a checkpoint first."""

    def __init__(self, number: int, saves: bool = True) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number
        self.saves = saves


class StopSignals:
    """A context in which a signal is only noted. Raising at a random point could leave the weights half updated.

    Args:
        policy: With one rank, each of its forward passes checks for a signal too.
        stopping: It is set on a signal, for whatever is waiting.
    """

    def __init__(self, policy: PreparedModel, stopping: threading.Event) -> None:
        self._policy = policy
        self._stopping = stopping
        self._received = 0  # the first signal's number
        self._received_at = 0.0
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, self._note)
                self._cleanup.callback(signal.signal, number, previous_handler or signal.SIG_DFL)
        if self._policy.ranks.size == 1:
            hook = self._policy.lm.register_forward_pre_hook(lambda *_: self.check())
            self._cleanup.enter_context(hook)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check(self) -> None:
        """Raise `Stopped` in all ranks if any has had a signal. Every rank calls it at once."""
        ranks = self._policy.ranks
        if ranks.any(bool(self._received)):
            raise ranks.shared(Stopped(max(ranks.gather(self._received))))

    def _note(self, number: int, _: Any) -> None:
        if not self._received:
            self._received_at = time.monotonic()
            self._received = number
            self._stopping.set()
            log.warning("Saving as soon as possible. Ctrl-C in a moment quits without it.")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_SECONDS:
            raise Stopped(number, saves=False)
