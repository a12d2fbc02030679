"""policy-zoo alone: how much longer the `agent` workload's sampling takes when each reply sleeps for 0 to 2 s.

If episodes advance independently, it takes at most 1.25 times the slowest episode's sleeps longer.
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from itertools import count

from benchmarks.speed.episodes import Reader
from benchmarks.speed.trainers import run_ours
from benchmarks.speed.workloads import WORKLOADS, Job, add_arguments, make_job

ALLOWANCE = 1.25


def time_sampling(job: Job, longest_sleep: float, lockstep: bool = False) -> list[tuple[float, float]]:
    """For each step after the warm-up, the seconds of sampling, and the most that one of its episodes slept."""
    numbers = count()
    episodes_of_step = defaultdict(list)

    class SlowReader(Reader):
        def reset(self, observations: list[str], step_index: int) -> None:
            super().reset(observations)
            self.stream = random.Random(next(numbers))
            self.slept = 0.0
            episodes_of_step[step_index].append(self)

        def step(self, text: str) -> tuple[str, float, bool]:
            seconds = self.stream.uniform(0, longest_sleep)
            time.sleep(seconds)
            self.slept += seconds
            return super().step(text)

    # With equal rewards and no KL penalty the update is skipped, so every case samples with the same weights.
    settings = job.settings | {"environment": SlowReader, "lockstep_episodes": lockstep, "beta": 0.0}
    rows = [row | {"step_index": index // job.prompts} for index, row in enumerate(job.rows)]
    with tempfile.TemporaryDirectory() as folder:
        steps = run_ours(replace(job, rows=rows, settings=settings, rewards=[]), folder)
    slowest = [max(episode.slept for episode in episodes_of_step[index]) for index in range(job.steps)]
    return [(step["sampling_time"], slept) for step, slept in zip(steps, slowest, strict=True)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--longest_sleep", type=float, default=2.0, help="in seconds")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    job = make_job(WORKLOADS["agent"], args, args.steps + 1)

    awake = time_sampling(job, 0.0)
    asleep = time_sampling(job, args.longest_sleep)
    in_lockstep = time_sampling(job, args.longest_sleep, lockstep=True)
    for (without, _), (seconds, slowest), (lockstep, _) in zip(awake, asleep, in_lockstep, strict=True):
        limit = without + ALLOWANCE * slowest
        print(
            f"Without sleeps {without:.1f} s, with them {seconds:.1f} s, and in lockstep {lockstep:.1f} s. The slowest "
            f"episode slept {slowest:.1f} s, so the limit is {limit:.1f} s: {'kept' if seconds <= limit else 'missed'}."
        )


if __name__ == "__main__":
    main()
