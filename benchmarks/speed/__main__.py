"""Time the workloads in policy-zoo and in TRL, in turn, each in a process of its own. Run nothing else meanwhile.

The data folder holds gsm8k_train.jsonl and gsm8k_pairs.jsonl. docs/performance.md describes them and the workloads.
"""

from __future__ import annotations

import argparse
import json
import sys
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.speed.matrices import matrix_rate, matrix_work
from benchmarks.speed.process import ROOT, Failed, Run, alone, measure
from benchmarks.speed.tuning import tune
from benchmarks.speed.workloads import WORKLOADS, Job, add_arguments, make_job


def report(label: str, job: Job, run: Run, rate: float) -> float:
    """Print the steps after the first, and return their median seconds."""
    tokens = [round(b - a) for a, b in pairwise([0, *(step["num_tokens"] for step in run.steps)])]
    work, seconds = alone(matrix_work, job, tokens), [step["step_time"] for step in run.steps[1:]]
    names = [name for name in run.steps[0] if name.endswith("_time") and name != "step_time"]
    phases = {name.removesuffix("_time"): median(step[name] for step in run.steps[1:]) for name in names}
    print(
        f"  {label}: {median(seconds):.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), "
        f"{sum(tokens[1:]) / sum(seconds):.0f} tokens/s, peak {run.peak:.2f} GB, "
        f"{sum(work[1:]) / sum(seconds) / rate:.0%} of the matmul rate\n    "
        + ", ".join(f"{name} {value:.1f}" for name, value in phases.items()),
        flush=True,
    )
    return median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--tune", action="store_true", help="find TRL's best settings here; always on a GPU")
    parser.add_argument("--vllm_python", default=sys.executable, help="a Python with TRL and vLLM")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results.json")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    jobs = {name: make_job(WORKLOADS[name], args, args.steps + 1) for name in args.workloads}

    results = {}
    for name, job in jobs.items():
        rate, workload = alone(matrix_rate, args.device), WORKLOADS[name]
        print(f"{name}, where matmuls run at {rate / 1e9:.0f} GFLOP/s", flush=True)
        tunes = args.tune or args.device != "cpu"
        peer = tune(job, workload.microbatches, args.vllm_python) if tunes else workload.peer
        ours = measure(job)
        seconds = report("policy-zoo", job, ours, rate)
        theirs = measure(job, peer, args.vllm_python)
        speedup, memory = report(f"TRL, {peer}", job, theirs, rate) / seconds, ours.peak / theirs.peak
        print(f"  {speedup:.2f} times the speed, in {memory:.2f} of the memory", flush=True)
        results[name] = {"speedup": speedup, "memory_ratio": memory}
        args.results.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"A trainer failed. {error}")
