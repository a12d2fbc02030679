"""Running a function in a process of its own, so that its peak memory is its own too."""

from __future__ import annotations

import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.speed.trainers import run_ours, run_trl
from benchmarks.speed.workloads import Job, Peer, Row

ROOT = Path(__file__).parents[2]
GRACE = 3  # seconds that a process gets to end its own children, before it is killed


class Failed(Exception):
    """The process ended without a result."""


class OutOfTime(Failed):
    """The process was ended at its timeout."""


@dataclass(frozen=True)
class Run:
    metrics: list[Row]
    peak: float  # in GB: resident memory on a CPU, and the allocator's on a GPU

    @property
    def steps(self) -> list[Row]:
        return [row for row in self.metrics if "step_time" in row]


def execute(command: Sequence[str], timeout: float | None = None, log: Path | None = None) -> None:
    """Run a command in the repository's root. It is ended after `timeout` seconds, and its output is added to `log`."""
    # A file and not a pipe, which a grandchild could hold open past the timeout.
    with log.open("a+b") if log else tempfile.TemporaryFile() as output:
        start = output.tell()
        process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT, process_group=0
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise OutOfTime(f"It was ended after {timeout:.0f} s.") from None
        finally:
            _end_group(process)
        if status:
            output.seek(start)
            raise Failed(f"It ended with status {status}:\n{output.read().decode(errors='replace')[-1500:]}")


def _end_group(process: subprocess.Popen[bytes]) -> None:
    for request in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(GRACE)


def alone(
    function: Callable[..., Any],
    *arguments: Any,
    python: str = sys.executable,
    timeout: float | None = None,
    log: Path | None = None,
) -> Any:
    """The function's result, from a new process of `python`. `timeout` and `log` are as for `execute`."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, arguments)))
        execute([python, "-c", f"from {__name__} import serve; serve()", str(file)], timeout, log)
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
    return Run(metrics, peak_memory(job.device))


def peak_memory(device: str) -> float:
    """This process's, in GB."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
    import torch

    return torch.cuda.max_memory_allocated() / 1e9
