"""Running one piece of the check, in processes that end in time."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.gpu.card import Card
from benchmarks.gpu.marked_tests import run_tests
from benchmarks.gpu.models import save_model
from benchmarks.gpu.offloading import measure_offloading
from benchmarks.gpu.ours import measure_ours
from benchmarks.gpu.peer import measure_trl
from benchmarks.gpu.plan import Piece
from benchmarks.gpu.profiling import profile_slowest_phase
from benchmarks.gpu.rows import Data
from benchmarks.gpu.workloads import TRL_SAMPLERS, Workload
from benchmarks.speed.process import Failed, OutOfTime, alone
from benchmarks.speed.workloads import Job, Peer, Row

SHORTEST_PROCESS = 10  # seconds. With less, it would not get past its imports
TIMED_STEPS = 2
TIMED_STEPS_OF_TRLS_GRPO = 1  # each takes about a minute


@dataclass(kw_only=True)
class Runner:
    """A model is made when a piece first needs it, and kept in `scratch` for the later ones."""

    card: Card
    device: str
    workloads: dict[str, Workload]
    data: Data
    timed_steps: int | None  # None: the defaults above
    scratch: Path
    output: Path
    log: Path
    _ends: float = 0.0  # when the present piece has to
    _rows: dict[str, list[Row]] = field(default_factory=dict)  # of the workloads whose model is saved
    _too_large: set[tuple[str, Peer]] = field(default_factory=set)  # TRL's settings for a workload's update

    def run(self, piece: Piece, seconds: float) -> Row:
        """The piece's figures. Raises OutOfTime if it does not fit in `seconds`, and otherwise Failed."""
        self._ends = time.monotonic() + seconds
        if piece.part == "tests":
            return run_tests(self.device == "cpu", self._time_left(), self.log)
        if piece.part == "offloading":
            return self._call(measure_offloading, self.device, self.timed_steps or TIMED_STEPS)
        if piece.part == "profile":
            job = self._job(piece.workload, timed_steps=2)
            return {"workload": piece.workload} | self._train(profile_slowest_phase, job, self.output / "profile.txt")
        if piece.is_peer:
            return self._run_trl(piece.workload, TRL_SAMPLERS[piece.trainer])
        return self._train(measure_ours, self._job(piece.workload, self.timed_steps or TIMED_STEPS), self.card)

    def _run_trl(self, name: str, sampler: str) -> Row:
        workload = self.workloads[name]
        default_steps = TIMED_STEPS_OF_TRLS_GRPO if workload.algorithm == "grpo" else TIMED_STEPS
        job = self._job(name, self.timed_steps or default_steps)
        for peer in workload.peers_for(sampler, self.card.memory_gb):
            if (name, peer) in self._too_large:
                continue
            figures = self._train(measure_trl, job, peer)
            if figures is not None:
                return figures
            print(f"  out of memory with {peer}", flush=True)
            if sampler == "generate":  # continuous batching leaves the update no more room, and may leave it less
                self._too_large.add((name, replace(peer, sampler="continuous")))
        raise Failed("TRL ran out of memory with each of its settings.")

    def _job(self, name: str, timed_steps: int) -> Job:
        shape = self.workloads[name].shape
        model = str(self.scratch / shape.name)
        if name not in self._rows:
            users = {other: workload for other, workload in self.workloads.items() if workload.shape == shape}
            self._rows |= self._call(save_model, shape, users, self.data, self.device, model)
        return self.workloads[name].job(model, self.device, self._rows[name], timed_steps)

    def _train(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's last argument is a folder. It is made here, as a process that is killed would leave it."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            return self._call(function, *arguments, folder)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return alone(function, *arguments, timeout=self._time_left(), log=self.log)

    def _time_left(self) -> float:
        left = self._ends - time.monotonic()
        if left < SHORTEST_PROCESS:
            raise OutOfTime("There was no time left for it.")
        return left
