"""The working directory during reward calls. A process has only one, for all of its threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharding import UserError


class WorkingFolder:
    """The `folder` in which a process's reward functions run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._outside = folder
        self._calls_inside = 0
        self._calls_beside = 0
        self._lock = threading.Lock()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """A context in the folder. Of calls that overlap, the first enters it, and the last undoes any `chdir`."""
        with self._lock:
            self._note_outside()
            if not self._calls_inside:
                os.chdir(self._folder)
            self._calls_inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls_inside -= 1
                if not self._calls_inside:
                    os.chdir(self._outside)

    @contextmanager
    def unchanged(self, reward_name: str) -> Iterator[None]:
        """A context for a call beside training, which refuses the reward `reward_name` if it leaves the directory."""
        with self._lock:
            self._note_outside()
            self._calls_beside += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls_beside -= 1
                if not self._calls_inside and Path.cwd() != self._outside:
                    os.chdir(self._outside)
                    raise UserError(
                        f"The working directory changed while the reward {reward_name} ran beside the training. "
                        "Do not call os.chdir, or run the reward in a worker with --reward_workers 1."
                    )

    def _note_outside(self) -> None:
        if not (self._calls_inside or self._calls_beside):  # or else a call may have changed it
            self._outside = Path.cwd()
