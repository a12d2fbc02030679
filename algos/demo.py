"""`python -m algos.demo`: teach a small model to answer a sum, or to use a calculator, on a CPU, in minutes."""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable
from typing import Any

from algos import GRPO, PPO, RLOO, Algorithm, Distill, ReMax, UserError, train
from algos.calculator_demo import run_calculator_demo
from algos.outputs.exit_status import short_errors
from rewards import accuracy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RL_ALGORITHMS = {"grpo": GRPO, "remax": ReMax, "rloo": RLOO, "ppo": PPO}
MAX_TOKENS = 20
HELD_OUT = 50
PROMPTS = 4
STEPS = 30
SETTINGS: dict[str, Any] = {
    "num_generations": 8,
    "num_generations_eval": 4,
    "max_completion_length": MAX_TOKENS,
    "learning_rate": 2e-5,
}


def sums() -> list[dict[str, Any]]:
    """Every sum and non-negative difference of two numbers up to 20, each once, in a fixed random order."""
    pairs = [(a, b) for a in range(1, 21) for b in range(1, a + 1)]
    problems = [(f"{a} + {b}", a + b) for a, b in pairs] + [(f"{a} - {b}", a - b) for a, b in pairs]
    random.Random(0).shuffle(problems)
    return [{"prompt": f"What is {problem}?", "answer": answer} for problem, answer in problems]


def right_and_stopped(completions: list[str], completion_ids: list[list[int]], answer: list[int]) -> list[float]:
    """1 for ending on the right number and stopping short of the token limit."""
    return [
        float(right == 1 and len(ids) < MAX_TOKENS)
        for right, ids in zip(accuracy(completions, answer), completion_ids, strict=True)
    ]


def make_algorithm(name: str, teacher: str | None) -> Algorithm:
    """The RL algorithms run without a KL penalty, which spares them a reference model."""
    if name == "distill":
        return Distill(teacher_model_name_or_path=teacher)
    if teacher:
        raise UserError("--teacher is only for --algorithm distill. Drop one of them.")
    return RL_ALGORITHMS[name](beta=0.0)


def run_sums_demo(algorithm: Algorithm, **settings: Any) -> str:
    """Train with `algorithm` and the command's `settings`, and return a table of the held-out accuracies."""
    rows = sums()
    result = train(
        algorithm,
        dataset=rows[HELD_OUT:],
        eval_dataset=rows[:HELD_OUT],
        reward_funcs=[right_and_stopped, accuracy],
        reward_weights=[1, 0],  # the second is only logged
        prompts_per_step=PROMPTS,
        **SETTINGS,
        **settings,
    )
    before, after = (row for row in result.metrics if "eval_reward" in row)
    lines = [f"Held-out sampled accuracy, on {HELD_OUT} questions with 4 samples each:"]
    for label, name in (("right and stopped", "eval_reward"), ("right last number", "eval_rewards/accuracy/mean")):
        lines.append(f"  {label}: before {before[name]:.3f}, after {after[name]:.3f}")
    return "\n".join(lines)


def main() -> None:
    """Train, and print the held-out accuracy before and after."""
    tasks: dict[str, Callable[..., str]] = {"sums": run_sums_demo, "calculator": run_calculator_demo}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--task", choices=tasks, default="sums", help="with calculator, a short SFT comes first")
    parser.add_argument("--algorithm", choices=[*RL_ALGORITHMS, "distill"], default="grpo", help="what to train with")
    parser.add_argument("--teacher", help="for distill: a model that has learned the task, such as this demo's")
    parser.add_argument("--model", default=MODEL, help="Hub id or folder")
    parser.add_argument("--seed", type=int, default=42, help="fixes the data order and the samples")
    parser.add_argument("--max_steps", type=int, default=STEPS, help="optimizer steps of the algorithm")
    parser.add_argument("--output_dir", help="by default a new folder in runs/")
    parser.add_argument("--rollout", default="auto", help="what to sample with")
    parser.add_argument("--max_staleness", type=int, default=0, help="sample so many steps ahead of training")
    settings = vars(parser.parse_args())

    run_task = tasks[settings.pop("task")]
    with short_errors():
        algorithm = make_algorithm(settings.pop("algorithm"), settings.pop("teacher"))
        print(run_task(algorithm, **settings))


if __name__ == "__main__":
    main()
