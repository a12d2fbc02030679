"""The demo's second task: SFT teaches a model how to call a calculator, and GRPO to solve problems with it.

The demonstrations are bare arithmetic on small numbers. The problems are products of three-digit numbers, put in words.
No demonstration shows how to turn those into an expression: that has to come from the reward.
"""

from __future__ import annotations

import operator
import random
import re
from pathlib import Path
from typing import Any

from algos import SFT, Algorithm, Evaluate, train
from algos.outputs.run_directory import default_output_dir
from rewards import accuracy

HELD_OUT_PROBLEMS = 200
SFT_SETTINGS: dict[str, Any] = {"max_steps": 6, "prompts_per_step": 4, "learning_rate": 5e-5}
RL_SETTINGS: dict[str, Any] = {"num_generations": 8, "prompts_per_step": 4, "learning_rate": 2e-5}
EPISODE_SETTINGS: dict[str, Any] = {"max_tool_calling_iterations": 1, "max_turn_length": 48}

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_EXPRESSION = re.compile(r"\s*([0-9]{1,12})\s*([-+*])\s*([0-9]{1,12})\s*")
_WORDINGS = (
    "What is {} times {}?",
    "Multiply {} by {}.",
    "Find the product of {} and {}.",
    "A box holds {} nails. How many nails are in {} boxes?",
    "A hall has {} rows of {} seats. How many seats does it have?",
    "A field is {} m long and {} m wide. What is its area?",
    "A ticket costs {} dollars. What do {} tickets cost?",
    "A ship sails {} km a day. How far does it sail in {} days?",
)


def calculator(expression: str) -> int:
    """Add, subtract or multiply two whole numbers.

    Args:
        expression: Two numbers with +, - or * between them.
    """
    parts = _EXPRESSION.fullmatch(str(expression))
    if not parts:
        raise ValueError("Give two whole numbers with +, - or * between them.")
    left, sign, right = parts.groups()
    return _OPERATORS[sign](int(left), int(right))


def demonstrations(count: int) -> list[dict[str, Any]]:
    """`count` conversations in which the assistant passes an expression to the calculator, and repeats the result."""
    from transformers.utils import get_json_schema

    stream = random.Random(0)
    rows = []
    for index in range(count):
        smaller, larger = sorted(stream.sample(range(10, 100), 2))
        expression = f"{larger} {'+-*'[index % 3]} {smaller}"
        result = calculator(expression)
        call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
        messages = [
            {"role": "user", "content": f"What is {expression}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "calculator", "content": str(result)},
            {"role": "assistant", "content": f"The answer is {result}."},
        ]
        rows.append({"messages": messages, "tools": [get_json_schema(calculator)]})
    return rows


def products(count: int) -> list[dict[str, Any]]:
    """The first `count` of a fixed series of problems. No two have the same pair of numbers, in either order."""
    stream = random.Random(0)
    rows: dict[frozenset[int], dict[str, Any]] = {}
    while len(rows) < count:
        left, right = stream.sample(range(100, 1000), 2)
        wording = _WORDINGS[len(rows) % len(_WORDINGS)]
        rows.setdefault(frozenset((left, right)), {"prompt": wording.format(left, right), "answer": left * right})
    return list(rows.values())


def run_calculator_demo(
    algorithm: Algorithm, model: str, output_dir: str | None, max_steps: int, max_staleness: int = 0, **shared: Any
) -> str:
    """Train, and return a table of the held-out accuracies.

    Args:
        algorithm: What follows SFT.
        model: The model to start from.
        output_dir: It gets a folder for each training run and for each evaluation.
        max_steps: The steps of `algorithm`.
        max_staleness: How many steps ahead `algorithm` samples.
        shared: Settings for every stage that samples, with the `seed`.
    """
    rows = products(HELD_OUT_PROBLEMS + max(1, max_steps) * RL_SETTINGS["prompts_per_step"])
    held_out = rows[:HELD_OUT_PROBLEMS]
    folder = Path(output_dir or default_output_dir("calculator"))
    name = type(algorithm).__name__
    with_tool = {"tools": [calculator], "tool_format": "text", **EPISODE_SETTINGS}
    without_tool = {"max_completion_length": EPISODE_SETTINGS["max_turn_length"]}

    after_sft = train(
        SFT(assistant_only_loss=True),
        model=model,
        dataset=demonstrations(SFT_SETTINGS["max_steps"] * SFT_SETTINGS["prompts_per_step"]),
        tool_format="text",
        seed=shared["seed"],
        output_dir=folder / "sft",
        **SFT_SETTINGS,
    ).output_dir
    after_rl = train(
        algorithm,
        model=after_sft,
        dataset=rows[HELD_OUT_PROBLEMS:],
        reward_funcs=[accuracy],
        max_steps=max_steps,
        max_staleness=max_staleness,
        output_dir=folder / name.lower(),
        **RL_SETTINGS,
        **with_tool,
        **shared,
    ).output_dir

    evaluations = [
        ("at the start", model, with_tool),
        ("after SFT", after_sft, with_tool),
        (f"after {name}", after_rl, with_tool),
        ("at the start, without the tool", model, without_tool),
        (f"after {name}, without the tool", after_rl, without_tool),
    ]
    lines = [f"Held-out accuracy on {len(held_out)} products of three-digit numbers, decoded greedily:"]
    for label, weights, settings in evaluations:
        [metrics] = train(
            Evaluate(temperature=0),
            model=weights,
            dataset=held_out,
            reward_funcs=[accuracy],
            output_dir=folder / "-".join(re.findall(r"\w+", f"evaluate {label.lower()}")),
            **settings,
            **shared,
        ).metrics
        lines.append(f"  {label}: {metrics['eval_reward']:.3f} ± {metrics['eval_reward_stderr']:.3f}")
    return "\n".join(lines)
