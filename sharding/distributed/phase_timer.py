"""Timing the phases of a training step, for the `*_time` metrics."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

import torch

Phase = Literal["sampling", "rewards", "reference", "forward_backward", "optimizer", "sync"]


class _Transition(NamedTuple):
    timestamp: Any  # a CUDA event on a GPU, and seconds on a CPU
    phase: Phase | None  # the phase that begins here


class PhaseTimer:
    """Measures this rank's seconds in each phase since `start`.

    Args:
        device: Where the work runs. A GPU is timed with CUDA events, so only `metrics` waits for it.

    Attributes:
        current: The running phase, if any. After an error, it is the phase that raised the error.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.start()

    def start(self) -> None:
        """Begin timing a new step."""
        self.current: Phase | None = None
        self._transitions = [_Transition(self._timestamp(), None)]

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        """Count this block's time for the phase `name`, and not for any phase that it is nested in."""
        outer = self.current
        self._switch_to(name)
        yield  # not in a `try`, so that `current` still names the phase after an error
        self._switch_to(outer)

    def metrics(self) -> dict[str, float]:
        """The seconds since `start`: in all as `step_time`, and in each phase as `PHASE_time`."""
        now = self._timestamp()
        if self._on_gpu:
            now.synchronize()
        seconds = {"step": self._seconds_between(self._transitions[0].timestamp, now)}
        seconds |= dict.fromkeys(get_args(Phase), 0.0)
        for begin, end in pairwise([*self._transitions, _Transition(now, None)]):
            if begin.phase:
                seconds[begin.phase] += self._seconds_between(begin.timestamp, end.timestamp)
        return {f"{name}_time": value for name, value in seconds.items()}

    def _switch_to(self, name: Phase | None) -> None:
        self.current = name
        self._transitions.append(_Transition(self._timestamp(), name))

    def _timestamp(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds_between(self, earlier: Any, later: Any) -> float:
        if self._on_gpu:
            return earlier.elapsed_time(later) / 1000  # from milliseconds
        return later - earlier
