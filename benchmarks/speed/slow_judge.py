"""policy-zoo alone: how much of a slow judge's time `--max_staleness` hides, and whether that run resumes exactly."""

from __future__ import annotations

import argparse
import asyncio
import tempfile
from pathlib import Path
from typing import Any

from algos import GRPO, train
from algos.demo import MODEL, sums

SETTINGS = {
    "reward_funcs": ["benchmarks.speed.slow_judge.judge"],  # by name, so that it runs in a worker, as a user's does
    "prompts_per_step": 2,
    "disable_tqdm": True,
    "write_report": False,
}


async def judge(completion_ids: list[list[int]], seconds: float) -> list[float]:
    """Scores that differ within a group, so that no update is skipped."""
    await asyncio.sleep(seconds)
    return [sum(ids) % 100 / 100 for ids in completion_ids]


def time_steps(folder: Path, **settings: Any) -> float:
    """The seconds of all of a run's steps. The first counts too, as that is where the pipeline fills."""
    algorithm = GRPO(num_generations=4, max_completion_length=8)
    result = train(algorithm, dataset=sums(), output_dir=folder, **SETTINGS, **settings)
    return sum(row["step_time"] for row in result.metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each call of the judge")
    parser.add_argument("--max_staleness", type=int, default=3)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    serial_run = {"model": args.model, "max_steps": args.steps, "reward_kwargs": {"seconds": args.seconds}}
    stale_run = serial_run | {"max_staleness": args.max_staleness}
    middle = args.steps // 2

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        serial = time_steps(folder / "serial", **serial_run)
        overlapped = time_steps(folder / "overlapped", **stale_run)
        # A run of its own, as a save waits for the judge outside any step's time.
        time_steps(folder / "saved", save_steps=middle, **stale_run)
        time_steps(folder / "resumed", resume_from_checkpoint=folder / f"saved/checkpoint-{middle}", **stale_run)
        weights = {(folder / run / "model.safetensors").read_bytes() for run in ("overlapped", "saved", "resumed")}

    print(f"Serial: {serial:.1f} s, of which {serial - args.steps * args.seconds:.1f} s are not the judge's.")
    print(f"With --max_staleness {args.max_staleness}: {overlapped:.1f} s, or {overlapped / serial:.2f} of that.")
    print(f"A repeat and a resume from step {middle} end with {'the same' if len(weights) == 1 else 'OTHER'} weights.")


if __name__ == "__main__":
    main()
