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
from benchmarks.speed.supervised import difference_in_work
from benchmarks.speed.tuning import tune, tune_supervised
from benchmarks.speed.workloads import WORKLOADS, Job, Peer, Workload, add_arguments, make_job


def report(label: str, job: Job, run: Run, rate: float, known_work: dict[tuple[int, ...], list[float]]) -> float:
    """Print the steps after the first, and return their median seconds. `known_work` is by those steps' tokens."""
    tokens = [round(b - a) for a, b in pairwise([0, *(step["num_tokens"] for step in run.steps)])]
    timed_tokens = tuple(tokens[1:])
    if timed_tokens not in known_work:
        known_work[timed_tokens] = alone(matrix_work, job, tokens)
    work = known_work[timed_tokens]
    seconds = [step["step_time"] for step in run.steps[1:]]
    names = [name for name in run.steps[0] if name.endswith("_time") and not name.startswith(("step_", "wait/"))]
    phases = {name.removesuffix("_time"): median(step[name] for step in run.steps[1:]) for name in names}
    print(
        f"  {label}: {median(seconds):.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), "
        f"{sum(tokens[1:]) / sum(seconds):.0f} tokens/s, peak {run.peak:.2f} GB, "
        f"{sum(work[1:]) / sum(seconds) / rate:.0%} of the matmul rate\n    "
        + ", ".join(f"{name} {value:.1f}" for name, value in phases.items()),
        flush=True,
    )
    return median(seconds)


def choose_peers(workload: Workload, job: Job, args: argparse.Namespace) -> list[Peer]:
    if not args.tune and args.device == "cpu":
        return [peer for peer in (workload.peer, workload.packed_peer) if peer]
    if job.algorithm == "sft":
        return tune_supervised(job, workload.microbatches)
    return [tune(job, workload.microbatches, args.vllm_python)]


def compare(name: str, job: Job, args: argparse.Namespace) -> dict[str, float]:
    """Time the workload in both trainers. The ratios are to the fastest of TRL's settings."""
    rate = alone(matrix_rate, args.device)
    print(f"{name}, where matmuls run at {rate / 1e9:.0f} GFLOP/s", flush=True)
    peers = choose_peers(WORKLOADS[name], job, args)
    known_work: dict[tuple[int, ...], list[float]] = {}
    ours = measure(job)
    seconds = report("policy-zoo", job, ours, rate, known_work)

    ratios = []
    over_packed = {}
    for peer in peers:
        theirs = measure(job, peer, args.vllm_python)
        speedup = report(f"TRL, {peer}", job, theirs, rate, known_work) / seconds
        memory = ours.peak / theirs.peak
        difference = difference_in_work(job, ours.steps, theirs.steps) if job.algorithm == "sft" else None
        if difference:
            raise Failed(f"The two did not train on the same tokens: {difference}")
        print(f"  {speedup:.2f} times the speed, in {memory:.2f} of the memory", flush=True)
        ratios.append({"speedup": speedup, "memory_ratio": memory})
        if peer.is_packed:
            over_packed = {"speedup_over_packed": speedup}
    return min(ratios, key=lambda of_peer: of_peer["speedup"]) | over_packed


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
        results[name] = compare(name, job, args)
        args.results.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"A trainer failed. {error}")
