"""The demo's task in policy-zoo and in TRL: the held-out accuracy that each reaches, and the time of its steps."""

from __future__ import annotations

import argparse
import sys
from itertools import accumulate
from statistics import fmean

from algos import demo
from benchmarks.speed.process import Run, measure
from benchmarks.speed.tuning import tune
from benchmarks.speed.workloads import COMMON, Job, add_arguments, locate, right_and_stopped


def plot(runs: dict[str, list[Run]], path: str) -> None:
    """A line for each seed, of the mean reward in the last five steps."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 2.6), layout="constrained").subplots()
    for (trainer, own), colour in zip(runs.items(), ("#0072b2", "#d55e00"), strict=True):
        for run in own:
            rewards = [step["reward"] for step in run.steps]
            means = [fmean(rewards[max(0, end - 4) : end + 1]) for end in range(len(rewards))]
            minutes = list(accumulate(step["step_time"] / 60 for step in run.steps))
            axes.plot(minutes, means, color=colour, label=trainer if run is own[0] else None)
    axes.set(xlabel="minutes of training", ylabel="right and stopped", xlim=0, ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, data=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2])
    parser.add_argument("--plot", help="an SVG file for the training reward over time")
    parser.add_argument("--vllm_python", default=sys.executable, help="a Python with TRL and vLLM")
    args = parser.parse_args()
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in demo.sums()]
    held_out, rows = rows[: demo.HELD_OUT], rows[demo.HELD_OUT :]
    runs: dict[str, list[Run]] = {"policy-zoo": [], "TRL": []}
    peer = None
    for seed in args.seeds:
        settings = COMMON | demo.SETTINGS | {"shuffle_dataset": True, "seed": seed}
        rewards = [right_and_stopped]
        job = Job("grpo", locate(args.model), args.device, rows, demo.PROMPTS, demo.STEPS, settings, rewards, held_out)
        peer = peer or tune(job, (8, 16, 32), args.vllm_python)
        for trainer in runs:
            run = measure(job, peer if trainer == "TRL" else None, args.vllm_python)
            accuracy, seconds = run.metrics[-1]["eval_reward"], sum(step["step_time"] for step in run.steps)
            label = f"TRL, {peer}" if trainer == "TRL" else trainer
            print(f"{label}, seed {seed}: {accuracy:.3f} after {seconds:.0f} s", flush=True)
            runs[trainer].append(run)
        if args.plot:
            plot(runs, args.plot)


if __name__ == "__main__":
    main()
