"""A profile of the slowest phase of a policy-zoo step, as a table of kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu.ours import Recorder
from benchmarks.gpu.steps import describe_steps
from benchmarks.speed.trainers import now
from benchmarks.speed.workloads import Job, Row

TABLE_ROWS = 30
NAME_WIDTH = 160


class _Kernels:
    """Time and calls by kernel. On a CPU they are operators, and each includes those that it calls."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.wall_seconds = 0.0
        self.nanoseconds: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()

    @contextmanager
    def recording(self) -> Iterator[None]:
        from torch.autograd import DeviceType
        from torch.profiler import ProfilerActivity, profile

        on_cpu = self.device == "cpu"
        with profile(activities=[ProfilerActivity.CPU if on_cpu else ProfilerActivity.CUDA]) as profiler:
            started = now()
            yield
            self.wall_seconds += now() - started
        # The raw events, since `key_averages` first builds a tree of them, and sampling launches about half a million.
        wanted = DeviceType.CPU if on_cpu else DeviceType.CUDA
        for event in profiler.profiler.kineto_results.events():
            if event.device_type() == wanted and not event.is_user_annotation():
                name = event.name()
                self.nanoseconds[name] += event.duration_ns()
                self.calls[name] += 1

    def table(self) -> list[str]:
        lines = [f"{'ms':>10} {'share':>6} {'calls':>8}  kernel"]
        for name, nanoseconds in self.nanoseconds.most_common(TABLE_ROWS):
            share = nanoseconds / self.nanoseconds.total()
            lines.append(f"{nanoseconds / 1e6:10.1f} {share:6.1%} {self.calls[name]:8}  {name[:NAME_WIDTH]}")
        return lines


def profile_slowest_phase(job: Job, table: Path, folder: str) -> Row:
    """Write `table`. The job's last step is profiled, and the one before it shows which phase is the slowest."""
    from sharding.distributed.phase_timer import PhaseTimer

    recorder = Recorder(job)
    kernels = _Kernels(job.device)
    plain_phase = PhaseTimer.phase

    @contextmanager
    def phase(clock: PhaseTimer, name: Any) -> Iterator[None]:
        last_step = len(recorder.steps) == job.steps - 1
        if last_step and name == _slowest(recorder.steps[-1]):
            with kernels.recording(), plain_phase(clock, name):
                yield
        else:
            with plain_phase(clock, name):
                yield

    with mock.patch.object(PhaseTimer, "phase", phase):
        recorder.run(folder)
    if not kernels.calls:
        raise RuntimeError("torch.profiler recorded no kernels.")

    slowest = _slowest(recorder.steps[-2])
    busy = kernels.nanoseconds.total() / 1e9
    title = (
        f"{slowest}, with any phase within it: {kernels.wall_seconds:.2f} s under the profiler, "
        f"and {busy:.2f} s in {kernels.calls.total()} kernel calls"
    )
    table.write_text("\n".join([title, "", *kernels.table(), ""]), encoding="utf-8")
    return {"phase": slowest, "wall_seconds": kernels.wall_seconds, "kernel_seconds": busy, "table": table.name}


def _slowest(step: Row) -> str:
    seconds = describe_steps([step])["phase_seconds"]
    return max(seconds, key=seconds.__getitem__)
