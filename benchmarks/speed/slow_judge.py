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


def time_steps(folder: Path, **settings: Any) -> tuple[float, float]:
    """The seconds of all of a run's steps, and how many of them it waited for the judge."""
    algorithm = GRPO(num_generations=4, max_completion_length=8)
    rows = train(algorithm, dataset=sums(), output_dir=folder, **SETTINGS, **settings).metrics
    return sum(row["step_time"] for row in rows), sum(row["wait/rewards_time"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each call of the judge")
    parser.add_argument("--max_staleness", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=3, help="of a serial and an overlapped run")
    args = parser.parse_args()
    if args.steps < 2 or args.pairs < 1:
        parser.error("--steps must be at least 2, and --pairs at least 1")
    serial_run = {"model": args.model, "max_steps": args.steps, "reward_kwargs": {"seconds": args.seconds}}
    stale_run = serial_run | {"max_staleness": args.max_staleness}
    middle = args.steps // 2

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # This run also warms up. It is not the timed one, as a save waits for the judge outside any step's time.
        time_steps(folder / "saved", save_steps=middle, **stale_run)
        time_steps(folder / "resumed", resume_from_checkpoint=folder / f"saved/checkpoint-{middle}", **stale_run)
        for pair in range(args.pairs):
            serial, serial_wait = time_steps(folder / f"serial-{pair}", **serial_run)
            overlapped, wait = time_steps(folder / f"overlapped-{pair}", **stale_run)
            print(
                f"Serial: {serial:.1f} s, waiting {serial_wait:.1f} s. With --max_staleness {args.max_staleness}: "
                f"{overlapped:.1f} s, waiting {wait:.1f} s. Ratio: {overlapped / serial:.2f}."
            )
        weights = {(folder / run / "model.safetensors").read_bytes() for run in ("saved", "resumed", "overlapped-0")}

    print(f"A repeat and a resume from step {middle} end with {'the same' if len(weights) == 1 else 'OTHER'} weights.")


if __name__ == "__main__":
    main()
