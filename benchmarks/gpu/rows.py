"""The workloads' rows: GSM8K's, or made-up ones of the same form."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.workloads import Workload
from benchmarks.speed.workloads import Row, read_rows


@dataclass(frozen=True)
class Data:
    """`problems` have a question and an answer. `pairs` have a prompt, a chosen and a rejected answer, as turns."""

    problems: list[Row]
    pairs: list[Row]

    @classmethod
    def read(cls, folder: Path) -> Data:
        problems = read_rows(folder / "gsm8k_train.jsonl")
        pairs = read_rows(folder / "gsm8k_pairs.jsonl")
        return cls(problems, [{name: pair[name] for name in ("prompt", "chosen", "rejected")} for pair in pairs])

    @classmethod
    def synthetic(cls) -> Data:
        problems = [
            {"question": f"A box holds {count} eggs. How many do 3 boxes hold?", "answer": f"They hold {3 * count}."}
            for count in range(2, 100)
        ]
        pairs = [
            {
                "prompt": _turn("user", problem["question"]),
                "chosen": _turn("assistant", problem["answer"]),
                "rejected": _turn("assistant", "They hold none."),
            }
            for problem in problems
        ]
        return cls(problems, pairs)

    @property
    def texts(self) -> list[str]:
        return [f"{problem['question']}\n{problem['answer']}\n\n" for problem in self.problems]

    def step_rows(self, workload: Workload, tokenizer: Any) -> list[Row]:
        """The rows of one step."""
        source = self.pairs if workload.algorithm == "dpo" else self.problems
        if len(source) < workload.prompts:
            raise ValueError(f"A step takes {workload.prompts} rows, and the data has {len(source)}.")
        if workload.algorithm == "dpo":
            return source[: workload.prompts]
        questions = [problem["question"] for problem in source[: workload.prompts]]
        if workload.prompt_tokens:
            questions = self._after_solved_problems(questions, workload.prompt_tokens, tokenizer)
        return [{"prompt": _turn("user", question)} for question in questions]

    def _after_solved_problems(self, questions: list[str], tokens: int, tokenizer: Any) -> list[str]:
        """Each question gets problems of its own, as a start that prompts share would be computed only once."""
        solved = self.texts[len(questions) :]
        filled = []
        for question in questions:
            ending = f"\n\n{question}"
            asked = tokenizer.apply_chat_template(_turn("user", ending), add_generation_prompt=True)["input_ids"]
            room = tokens - len(asked)
            text = ""
            ids: list[int] = []
            while len(ids) < room:
                if not solved:
                    raise ValueError(f"The data has too few problems to fill prompts of {tokens} tokens.")
                text += solved.pop()
                ids = tokenizer.encode(text, add_special_tokens=False)
            filled.append(tokenizer.decode(ids[:room]) + ending)
        return filled


def _turn(role: str, content: str) -> list[Row]:
    return [{"role": role, "content": content}]
