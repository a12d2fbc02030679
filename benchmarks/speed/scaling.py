"""policy-zoo alone: ReMax beside GRPO, ten times the prompts in a step, and a very long prompt."""

from __future__ import annotations

import argparse
from dataclasses import replace
from statistics import median

from benchmarks.speed.process import measure
from benchmarks.speed.workloads import SAMPLING, WORKLOADS, add_arguments, make_job

SHORT = WORKLOADS["grpo-short"]
CASES = {  # a workload, and its steps, of which the first warms up if there are several
    "grpo": (SHORT, 3),
    "remax": (replace(SHORT, algorithm="remax", settings=SAMPLING | {"num_generations": 7}), 3),
    "tenfold": (replace(SHORT, algorithm="grpo, warmed up on one prompt", prompts=10 * SHORT.prompts), 2),
    "long-prompt": (replace(SHORT, prompts=1, solved=21), 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    for name in args.cases:
        workload, steps = CASES[name]
        run = measure(make_job(workload, args, steps))
        seconds, last = [step["step_time"] for step in run.steps[1:] or run.steps], run.steps[-1]
        samples = workload.prompts * workload.settings["num_generations"]
        tokens = last["num_tokens"] - (run.steps[-2]["num_tokens"] if steps > 1 else 0)
        prompt = tokens / samples - last["completions/mean_length"]
        print(
            f"{name}: {median(seconds):.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), "
            f"peak {run.peak:.2f} GB, prompts of {prompt:.0f} tokens",
            flush=True,
        )


if __name__ == "__main__":
    main()
