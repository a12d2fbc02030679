"""The clock of the environments' time limit."""

from __future__ import annotations

import threading
import time

_TICK_SECONDS = 0.1
_FROZEN_AFTER_SECONDS = 0.5


class AwakeClock:
    """A clock that stands still while the whole process does, as when it is suspended or one call holds the GIL.

    No episode can reply meanwhile, so on the wall clock all of them would time out.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at = time.monotonic()
        self._seconds = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._tick, name="awake clock", daemon=True).start()

    def now(self) -> float:
        """The seconds for which the process has been awake since the clock was made."""
        with self._lock:
            previous = self._read_at
            self._read_at = time.monotonic()
            self._seconds += min(self._read_at - previous, _FROZEN_AFTER_SECONDS)
            return self._seconds

    def close(self) -> None:
        self._closed.set()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self.now()
