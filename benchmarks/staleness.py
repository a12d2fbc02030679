"""Compare the importance-sampling modes on stale samples, by what a model learns with each.

    python -m benchmarks.staleness long    # a tiny model that writes 256 digits, and is rewarded for counting
    python -m benchmarks.staleness sums    # the demo, whose samples have at most 20 tokens

Each row of the table is a mean over the seeds. The first has fresh samples, and so no correction.
"""

from __future__ import annotations

import argparse
import string
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PhiConfig, PhiForCausalLM, PreTrainedTokenizerFast

from algos import GRPO, demo, train
from algos.report.log_reader import RunLog, values
from algos.trainer.options import CorrectionMode

END = "<end>"
VOCABULARY = {token: index for index, token in enumerate([*string.digits, END])}
LONG_SETTINGS: dict[str, Any] = {"max_completion_length": 256, "max_steps": 60, "learning_rate": 3e-3}
MODES = get_args(CorrectionMode)
STEP_METRICS = ("sampling/frac_removed_tokens", "sampling/importance_sampling_ratio/mean", "grad_norm")


def counts_up(completion_ids: list[list[int]]) -> list[float]:
    """The share of a sample's digits that are one more than the digit before, modulo 10. By chance it is 0.1."""
    return [fmean(after == (before + 1) % 10 for before, after in pairwise(ids)) for ids in completion_ids]


def train_on_long_samples(seed: int, **settings: Any) -> None:
    """GRPO on a random model that never stops, with the demo's 4 prompts x 8 samples in a step."""
    digits = Tokenizer(models.WordLevel(VOCABULARY, unk_token=END))
    digits.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = PhiForCausalLM(PhiConfig(vocab_size=len(VOCABULARY), eos_token_id=VOCABULARY[END], **sizes))
    model.lm_head.bias.data[VOCABULARY[END]] = -100
    rows = [{"prompt": digit} for digit in string.digits]
    train(
        GRPO(beta=0.0),
        model=model,
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=digits, eos_token=END),
        dataset=rows * 2,
        eval_dataset=rows,
        reward_funcs=[counts_up],
        prompts_per_step=demo.PROMPTS,
        seed=seed,
        **LONG_SETTINGS,
        **settings,
    )


def train_on_sums(**settings: Any) -> None:
    """What `python -m algos.demo` runs."""
    demo.run_sums_demo(GRPO(beta=0.0), model=demo.MODEL, max_steps=demo.STEPS, **settings)


def table_row(label: str, runs: list[RunLog]) -> str:
    """The final held-out reward of `runs`, and the means of `STEP_METRICS` over all their steps."""
    rewards = [run.evaluations[-1]["eval_reward"] for run in runs]
    cells = [label, f"{fmean(rewards):.3f} ({', '.join(f'{reward:.3f}' for reward in rewards)})"]
    for name in STEP_METRICS:
        logged = [value for run in runs for value in values(run.steps, name)]
        cells.append(f"{fmean(logged):.3f}" if logged else "")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Print a row as soon as its runs are done."""
    tasks: dict[str, Any] = {"long": train_on_long_samples, "sums": train_on_sums}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--max_staleness", type=int, default=4)
    parser.add_argument("--modes", nargs="+", choices=["fresh", *MODES], default=["fresh", *MODES])
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 1, 2])
    parser.add_argument("--output_dir", type=Path, help="keeps the runs, with their reports")
    args = parser.parse_args()

    print(f"| Mode | Held-out reward (each seed's) | {' | '.join(STEP_METRICS)} |")
    with TemporaryDirectory() as temporary:
        for mode in args.modes:
            stale = {"max_staleness": args.max_staleness, "vllm_importance_sampling_mode": mode}
            runs = []
            for seed in args.seeds:
                folder = Path(args.output_dir or temporary) / f"{args.task}-{mode}-{seed}"
                tasks[args.task](seed=seed, output_dir=folder, rollout="torch", **({} if mode == "fresh" else stale))
                runs.append(RunLog.open(folder))
            print(table_row(mode, runs), flush=True)


if __name__ == "__main__":
    main()
