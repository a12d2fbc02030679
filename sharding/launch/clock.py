"""Where a step's time goes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

Phase = Literal["sampling", "rewards", "reference", "forward_backward", "optimizer", "sync"]


class Clock:
    """This rank's seconds in each phase since `start`. A GPU is waited for, or its work would count later."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.start()

    def start(self) -> None:
        self._started = self._now()
        self._seconds = dict.fromkeys(get_args(Phase), 0.0)

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        """A phase within another counts for itself alone."""
        started, counted = self._now(), sum(self._seconds.values())
        yield
        self._seconds[name] += self._now() - started - (sum(self._seconds.values()) - counted)

    def metrics(self) -> dict[str, float]:
        return {f"{name}_time": x for name, x in ({"step": self._now() - self._started} | self._seconds).items()}

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
