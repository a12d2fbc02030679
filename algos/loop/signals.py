"""SIGTERM and Ctrl-C, taken at a point where the run can be saved."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharding.models.model import Model

log = logging.getLogger("policy_zoo")

_ECHO_SECONDS = 2  # a launcher passes on the signal that its ranks may have had already


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int, saves: bool = True) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number, self.saves = number, saves


@contextmanager
def stop_requests(policy: Model, stopping: threading.Event) -> Iterator[Callable[[], None]]:
    """A function for every rank to call at once, which raises in all if one has had a signal.

    Nothing is raised at a random point, where weights may be half changed. One process also asks at each forward pass,
    and `stopping` is set for what waits.
    """
    ranks, received = policy.ranks, list[tuple[int, float]]()

    def note(number: int, _: Any) -> None:
        received.append((number, time.monotonic()))
        if number == signal.SIGINT and received[-1][1] - received[0][1] > _ECHO_SECONDS:
            raise Stopped(number, saves=False)
        if len(received) == 1:
            stopping.set()
            log.warning("Saving as soon as possible. Ctrl-C in a moment quits without it.")

    def check(*_: Any) -> None:
        if ranks.any(bool(received)):
            raise ranks.shared(Stopped(max(ranks.gather(received[0][0] if received else 0))))

    with ExitStack() as cleanup:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            cleanup.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        if ranks.size == 1:
            cleanup.enter_context(policy.lm.register_forward_pre_hook(check))
        yield check
