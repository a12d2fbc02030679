"""The host time and memory that one rank of many needs for a large step. Run nothing else meanwhile.

python -m benchmarks.bookkeeping             # the table in docs/scale.md, with a process for each row
python -m benchmarks.bookkeeping --rank 0    # one row, as JSON
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

from algos import GRPO, train
from algos.outputs.jsonl_logs import COMPLETIONS, JsonlLogs
from algos.trainer.trainer import Trainer
from benchmarks.bookkeeping.other_ranks import OtherRanks
from benchmarks.bookkeeping.transport import Stopwatch, Transport
from benchmarks.bookkeeping.workload import MadeUpRollout, Workload, first_letters, make_tokenizer, score_without_model
from rollout.logprobs.chunked_head import ChunkedHead
from sharding import peak_memory

STEPS = 2  # the last is reported. The trainer still holds the one before it while it collects


@dataclass(kw_only=True)
class Subclass(GRPO):
    """A user's algorithm that does not set `reads_all_tokens = False`."""


class _Measured(BaseException):
    """Ends the run before it saves a model."""


def measure_step(trainer: Trainer, transport: Transport) -> dict[str, float]:
    """Take a training step, and return its costs."""
    clock = transport.stopwatch.now
    add_completions = JsonlLogs.add_completions
    log_seconds = []

    def timed_add_completions(*arguments: Any) -> None:
        start = clock()
        add_completions(*arguments)
        log_seconds.append(clock() - start)

    transport.received_bytes = 0
    with patch.object(JsonlLogs, "add_completions", timed_add_completions):
        start = clock()
        trainer._step()
        total = clock() - start
    metrics = trainer.state.metrics
    seconds = {
        "samples": metrics["sampling_time"],
        "scores": metrics["rewards_time"],
        "microbatches": metrics["forward_backward_time"] + metrics["reference_time"],
        "log": sum(log_seconds),
    }
    seconds |= {"rest": total - sum(seconds.values()), "total": total}
    return {f"{name}_seconds": value for name, value in seconds.items()} | {
        "peak_gb": peak_memory(trainer.ranks.device) / 1e9,
        "received_mb": transport.received_bytes / 1e6,
        "mean_length": metrics["completions/mean_length"],
    }


def measure(workload: Workload, rank: int, reads_all_tokens: bool, log_completions: bool) -> dict[str, float]:
    """Set a run up as one process, and then take its steps as the rank `rank` of `workload.ranks`."""
    stopwatch = Stopwatch()
    MadeUpRollout.workload = workload
    MadeUpRollout.stopwatch = stopwatch

    def run(trainer: Trainer) -> None:
        before = peak_memory(trainer.ranks.device) / 1e9
        transport = Transport(trainer.ranks, stopwatch)
        with (
            transport.installed(rank, workload.ranks),
            OtherRanks(workload, transport).installed(),
            patch.object(ChunkedHead, "score", score_without_model),
            patch.object(trainer.ranks.clock, "_timestamp", stopwatch.now),
        ):
            costs = [measure_step(trainer, transport) for _ in range(STEPS)][-1]
        log = trainer.directory.folder / COMPLETIONS
        log_bytes = log.stat().st_size / STEPS if log.exists() else 0
        raise _Measured(costs | {"before_gb": before, "log_mb": log_bytes / 1e6})

    algorithm = Subclass if reads_all_tokens else GRPO
    with tempfile.TemporaryDirectory() as folder, patch.object(Trainer, "run", run):
        try:
            train(
                algorithm(beta=0.04, num_generations=workload.samples, max_completion_length=2 * workload.tokens),
                model=workload.model(),
                tokenizer=make_tokenizer(),
                dataset=workload.dataset(),
                reward_funcs=[first_letters],
                rollout=f"{MadeUpRollout.__module__}:{MadeUpRollout.__name__}",
                prompts_per_step=workload.prompts,
                max_steps=STEPS,
                max_tokens_per_microbatch=16384,
                log_completions=log_completions,
                output_dir=Path(folder) / "run",
                use_cpu=True,
                write_report=False,
            )
        except _Measured as measured:
            return measured.args[0]
    raise RuntimeError("The run has ended without a step.")


def print_table(ranks: int) -> None:
    """Measure each case in a process of its own, as the peak memory is a process's."""
    cases = {
        f"Rank {ranks // 2}": ["--rank", str(ranks // 2)],
        "Rank 0": ["--rank", "0"],
        "Rank 0, no log": ["--rank", "0", "--no_log"],
        f"Rank {ranks // 2}, `reads_all_tokens`": ["--rank", str(ranks // 2), "--reads_all_tokens"],
    }
    print("| | Samples | Scores | Micro-batches | Log | Rest | Total | Peak memory | Received |")
    print("|---" * 9 + "|")
    for name, options in cases.items():
        command = [sys.executable, "-m", "benchmarks.bookkeeping", *sys.argv[1:], *options]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        costs = json.loads(done.stdout.splitlines()[-1])
        seconds = " | ".join(f"{value:.1f} s" for key, value in costs.items() if key.endswith("_seconds"))
        print(f"| {name} | {seconds} | {costs['peak_gb']:.2f} GB | {costs['received_mb']:.0f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rank", type=int, help="The rank to measure")
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--prompts", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=16, help="For each prompt")
    parser.add_argument("--tokens", type=int, default=4000, help="In a sample, on average")
    parser.add_argument("--prompt_tokens", type=int, default=256)
    parser.add_argument("--reads_all_tokens", action="store_true", help="Train with a plain subclass of GRPO")
    parser.add_argument("--no_log", action="store_true", help="Write no completions.jsonl")
    arguments = parser.parse_args()
    if not 0 <= (arguments.rank or 0) < arguments.ranks or arguments.prompts % arguments.ranks:
        parser.error("--rank has to be below --ranks, and --prompts a multiple of --ranks.")
    if arguments.rank is None:
        print_table(arguments.ranks)
        return

    workload = Workload(**{item.name: getattr(arguments, item.name) for item in fields(Workload)})
    costs = measure(workload, arguments.rank, arguments.reads_all_tokens, not arguments.no_log)
    print(json.dumps({name: round(value, 3) for name, value in costs.items()}))


if __name__ == "__main__":
    main()
