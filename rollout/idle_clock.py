"""Measuring how long a sampler has had nothing to do."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class IdleClock:
    """Counts the seconds outside `busy` blocks. Any thread may use it, but the blocks must not overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = 0.0
        self._is_busy = False
        self._counted_until = time.monotonic()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._switch(is_busy=True)
        try:
            yield
        finally:
            self._switch(is_busy=False)

    def read(self) -> float:
        """The idle seconds since the last call."""
        with self._lock:
            self._count()
            seconds = self._seconds
            self._seconds = 0.0
        return seconds

    def _switch(self, is_busy: bool) -> None:
        with self._lock:
            self._count()
            self._is_busy = is_busy

    def _count(self) -> None:
        now = time.monotonic()
        if not self._is_busy:
            self._seconds += now - self._counted_until
        self._counted_until = now
