"""Time the grpo-short workload in policy-zoo and in TRL, in turn, each in a process of its own.

python benchmarks/grpo_short.py --data FOLDER    # the folder holds gsm8k_train.jsonl

docs/performance.md defines the workload. Run nothing else meanwhile.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, median

PROMPTS, SAMPLES = 4, 8
SHARED = {
    "num_generations": SAMPLES,
    "max_completion_length": 64,
    "beta": 0.04,
    "learning_rate": 1e-6,
    "shuffle_dataset": False,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
}


def distinct_characters(completions: list, **_: object) -> list[float]:
    """Hardly ever equal within a group, so that no sample can be skipped."""
    return [float(len(set(completion[0]["content"]))) for completion in completions]


def run_ours(model: str, rows: list[dict], steps: int, folder: str) -> tuple[list[float], list[float]]:
    from algos import GRPO, train

    metrics = train(
        GRPO(),
        model=model,
        dataset=rows,
        reward_funcs=[distinct_characters],
        prompts_per_step=PROMPTS,
        max_steps=steps,
        output_dir=folder,
        **SHARED,
    ).metrics
    return [row["step_time"] for row in metrics], [row["completions/mean_length"] for row in metrics]


def run_trl(model: str, rows: list[dict], steps: int, folder: str, microbatch: int) -> tuple[list[float], list[float]]:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: object, **__: object) -> None:
            seconds.append(time.perf_counter() - self.started)

    config = GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // microbatch,
        max_steps=steps,
        model_init_kwargs={"dtype": "float32"},
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **SHARED,
    )
    trainer = GRPOTrainer(model, distinct_characters, config, Dataset.from_list(rows), callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return seconds, [row["completions/mean_length"] for row in trainer.state.log_history[:steps]]


def measure(label: str, run, model: str, rows: list[dict], steps: int, *options: int) -> float:
    """Print one line of results, and return the median seconds of the steps after the first."""
    with tempfile.TemporaryDirectory() as folder:
        seconds, lengths = (values[1:] for values in run(model, rows, steps, folder, *options))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
    print(
        f"{label}: {median(seconds):.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f}), "
        f"{mean(lengths):.1f} tokens a sample, peak memory {peak:.1f} GB",
        flush=True,
    )
    return median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--trl_microbatch", type=int, nargs="+", default=[2, 4, 8], choices=[1, 2, 4, 8, 16, 32])
    args = parser.parse_args()
    steps = args.steps + 1
    lines = (args.data / "gsm8k_train.jsonl").read_text(encoding="utf-8").splitlines()[: steps * PROMPTS]
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]

    def alone(label: str, run, *options: int) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, label, run, args.model, rows, steps, *options).result()

    ours = alone("policy-zoo", run_ours)
    best = min(alone(f"TRL, micro-batches of {size}", run_trl, size) for size in args.trl_microbatch)
    print(f"Speed-up over TRL's best: {best / ours:.2f}")


if __name__ == "__main__":
    main()
