"""Running a function in a process of its own, so that its peak memory is its own too."""

from __future__ import annotations

import pickle
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.speed.trainers import run_ours, run_trl
from benchmarks.speed.workloads import Job, Peer, Row

ROOT = Path(__file__).parents[2]


class Failed(Exception):
    """The process ended without a result."""


@dataclass(frozen=True)
class Run:
    metrics: list[Row]
    peak: float  # in GB: resident memory on a CPU, and the allocator's on a GPU

    @property
    def steps(self) -> list[Row]:
        return [row for row in self.metrics if "step_time" in row]


def alone(function: Callable[..., Any], *arguments: Any, python: str = sys.executable) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, arguments)))
        command = [python, "-c", f"from {__name__} import serve; serve()", str(file)]
        ended = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if ended.returncode:
            raise Failed(f"It ended with status {ended.returncode}:\n{ended.stdout[-1500:]}")
        return pickle.loads(file.read_bytes())


def serve() -> None:
    file = Path(sys.argv[1])
    function, arguments = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps(function(*arguments)))


def measure(job: Job, peer: Peer | None = None, vllm_python: str = sys.executable) -> Run:
    """Run the job in policy-zoo, or in TRL as `peer` says."""
    return alone(_train, job, peer, python=vllm_python if peer and peer.sampler == "vllm" else sys.executable)


def _train(job: Job, peer: Peer | None) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        metrics = run_trl(job, folder, peer) if peer else run_ours(job, folder)
    if job.device == "cpu":
        return Run(metrics, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9)  # Linux counts in KiB
    import torch

    return Run(metrics, torch.cuda.max_memory_allocated() / 1e9)
