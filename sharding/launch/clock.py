"""Where a step's time goes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Literal, get_args

import torch

Phase = Literal["sampling", "rewards", "reference", "forward_backward", "optimizer", "sync"]


class Clock:
    """This rank's seconds in each phase since `start`. A GPU is timed with events, so only `metrics` waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.start()

    def start(self) -> None:
        self.current: Phase | None = None  # after an error, the phase that raised it
        self._changes: list[tuple[Any, Phase | None]] = [(self._now(), None)]

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        """A phase within another counts for itself alone."""
        outer = self.current
        self._change_to(name)
        yield
        self._change_to(outer)

    def metrics(self) -> dict[str, float]:
        end = self._now()
        if self._on_gpu:
            end.synchronize()
        seconds = {"step": self._between(self._changes[0][0], end)} | dict.fromkeys(get_args(Phase), 0.0)
        for (began, name), (ended, _) in pairwise([*self._changes, (end, None)]):
            if name:
                seconds[name] += self._between(began, ended)
        return {f"{name}_time": value for name, value in seconds.items()}

    def _change_to(self, name: Phase | None) -> None:
        self.current = name
        self._changes.append((self._now(), name))

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, earlier: Any, later: Any) -> float:
        return earlier.elapsed_time(later) / 1000 if self._on_gpu else later - earlier
