"""python examples/pipeline_data.py FOLDER

Writes the data of pipeline.sh: sums and differences of numbers up to 20. No test question is in any other file.
"""

import json
import random
import sys
from pathlib import Path

TEST_QUESTIONS = 50


def write(path: Path, rows: list[dict[str, object]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(folder: Path) -> None:
    rng = random.Random(0)
    numbers = [(a, b) for a in range(1, 21) for b in range(1, a + 1)]
    problems = [(f"{a} + {b}", a + b) for a, b in numbers] + [(f"{a} - {b}", a - b) for a, b in numbers]
    rng.shuffle(problems)

    questions: list[dict[str, object]] = []
    demonstrations: list[dict[str, object]] = []
    pairs: list[dict[str, object]] = []
    for problem, answer in problems:
        prompt = f"What is {problem}?"
        worked = f"{problem} = {answer}"
        bare = f"It is {answer}."
        wrong = f"{problem} = {answer + rng.randint(1, 9)}"
        questions.append({"prompt": prompt, "answer": answer})
        # The demonstrations answer in both ways. Only the preferences say that the worked one is better.
        demonstrations.append({"prompt": prompt, "completion": rng.choice([worked, bare])})
        pairs.append({"prompt": prompt, "chosen": worked, "rejected": rng.choice([bare, wrong])})

    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "test.jsonl", questions[:TEST_QUESTIONS])
    write(folder / "questions.jsonl", questions[TEST_QUESTIONS:])
    write(folder / "demonstrations.jsonl", demonstrations[TEST_QUESTIONS:])
    write(folder / "pairs.jsonl", pairs[TEST_QUESTIONS:])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
