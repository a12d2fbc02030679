"""How the `accuracy` reward judges real solutions.

python benchmarks/accuracy_reward.py --data FOLDER    # gsm8k_{train,test,pairs}.jsonl and math500_test.json
"""

import argparse
import json
import re
from pathlib import Path

from rewards import accuracy


def report(what: str, completions: list, golds: list, expected: float, **columns: list) -> None:
    agreed = accuracy(completions, golds, **columns).count(expected)
    print(f"{what}: {agreed} of {len(golds)} score {expected}")


def changed(gold: str) -> str:
    """With 1 added to its last number, or if it has none another text."""
    other, count = re.subn(r"\d+(?=\D*$)", lambda number: str(int(number[0]) + 1), gold)
    return other if count else "y + 1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data
    train, test, pairs = (
        [json.loads(line) for line in (folder / f"gsm8k_{name}.jsonl").read_text("utf-8").splitlines()]
        for name in ("train", "test", "pairs")
    )
    solutions = [row["answer"] for row in train + test]
    golds = [solution.rpartition("####")[2].strip() for solution in solutions]
    report("GSM8K's solutions", solutions, golds, 1)
    report("GSM8K's, with the whole solution as the gold", solutions, solutions, 1)
    report("GSM8K's, with the gold changed", solutions, list(map(changed, golds)), 0)

    workings = [solution.rpartition("####")[0] for solution in solutions]
    questions = [row["question"] for row in train + test]
    report("GSM8K's, without the line that marks the answer", workings, golds, 1, prompts=questions)
    hedges = [f"{solution} or {changed(gold)}" for solution, gold in zip(solutions, golds, strict=True)]
    report("GSM8K's, with a second answer", hedges, golds, 0)

    math = json.loads((folder / "math500_test.json").read_text("utf-8"))
    solutions, golds = [row["solution"] for row in math], [row["answer"] for row in math]
    report("MATH-500's solutions", solutions, golds, 1)
    report("MATH-500's, with the gold changed", solutions, list(map(changed, golds)), 0)

    hedges = [rf"{text} Or it is $\boxed{{{changed(gold)}}}$." for text, gold in zip(solutions, golds, strict=True)]
    report("MATH-500's, with a second answer", hedges * 2, golds + list(map(changed, golds)), 0)

    by_question = {row["question"]: row["answer"] for row in test}
    golds = [by_question[pair["prompt"][0]["content"]] for pair in pairs]
    report("Model solutions marked right", [pair["chosen"] for pair in pairs], golds, 1)
    report("Model solutions marked wrong", [pair["rejected"] for pair in pairs], golds, 0)


if __name__ == "__main__":
    main()
