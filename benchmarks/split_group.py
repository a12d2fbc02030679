"""The time of a GRPO update on one long prompt whose group is split into four micro-batches.

    python benchmarks/split_group.py

It uses only the first release's API. To time another version, put that checkout on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import algos
from rollout import Completion, Group

SAMPLES = 16
MICROBATCHES = 4


@dataclass(kw_only=True)
class RandomGroup(algos.GRPO):
    """Trains on one group of random tokens in each step, so nothing is sampled. The first is short, to warm up."""

    prompt_tokens: int = 4000
    sample_tokens: int = 256

    def collect(self, step: Any) -> list[Group]:
        stream = random.Random(step.number)
        divisor = 16 if step.number == 1 else 1

        def random_ids(count: int) -> list[int]:
            return [stream.randrange(100, 300) for _ in range(count // divisor)]

        completions = [Completion(random_ids(self.sample_tokens)) for _ in range(SAMPLES)]
        for index, completion in enumerate(completions):
            completion.advantage = index / SAMPLES - 0.4
        return [Group(random_ids(self.prompt_tokens), completions)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt_tokens", type=int, default=RandomGroup.prompt_tokens)
    parser.add_argument("--sample_tokens", type=int, default=RandomGroup.sample_tokens)
    parser.add_argument("--steps", type=int, default=1, help="after the one that warms up")
    args = parser.parse_args()

    algorithm = RandomGroup(beta=0.04, prompt_tokens=args.prompt_tokens, sample_tokens=args.sample_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        result = algos.train(
            algorithm,
            model=args.model,
            dataset=[{"prompt": "Unused"}],
            reward_funcs=["length_penalty"],
            max_completion_length=args.sample_tokens,
            output_dir=Path(scratch) / "run",
            prompts_per_step=1,
            max_steps=1 + args.steps,
            max_tokens_per_microbatch=args.prompt_tokens + SAMPLES // MICROBATCHES * args.sample_tokens,
            gradient_checkpointing=False,
            disable_tqdm=True,
        )
    print(f"The package is in {Path(algos.__file__).parent.parent}.")
    for row in result.metrics[1:]:
        print(
            f"Step {row['step']}: {row['step_time']:.1f} s, of which the reference {row['reference_time']:.1f} s, and "
            f"forward and backward {row['forward_backward_time']:.1f} s. Gradient norm {row['grad_norm']:.5f}."
        )


if __name__ == "__main__":
    main()
