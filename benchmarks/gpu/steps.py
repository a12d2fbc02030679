"""The figures that both trainers' steps give."""

from __future__ import annotations

from statistics import fmean, median

from benchmarks.speed.workloads import Row


def describe_steps(timed: list[Row]) -> Row:
    """`timed` are the metrics of the steps after the warm-up."""
    phases = [name for name in timed[0] if name.endswith("_time") and not name.startswith(("step_", "wait/"))]
    figures = {
        "step_seconds": median(step["step_time"] for step in timed),
        "phase_seconds": {name.removesuffix("_time"): median(step[name] for step in timed) for name in phases},
    }
    if "completions/mean_length" in timed[0]:
        figures["mean_length"] = fmean(step["completions/mean_length"] for step in timed)
    return figures | {"steps": timed}
