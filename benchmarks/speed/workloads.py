"""What is timed: the rows, rewards and settings that both trainers get."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Row = dict[str, Any]

COMMON = {"learning_rate": 1e-6, "shuffle_dataset": False, "gradient_checkpointing": False, "disable_tqdm": True}
SAMPLING = {"num_generations": 8, "max_completion_length": 64, "beta": 0.04}
AGENT = SAMPLING | {"max_completion_length": 512}  # more than its turns and observations can take
SUPERVISED = {"warmup_steps": 1}  # the first step's rate is then 0, so both trainers' second losses have to agree


@dataclass(frozen=True)
class Job:
    algorithm: str
    model: str
    device: str
    rows: list[Row]
    prompts: int
    steps: int
    settings: dict[str, Any]  # under the names that both trainers use
    rewards: list[Callable[..., Any]] = field(default_factory=list)
    held_out: list[Row] | None = None  # evaluated on after the last step
    turn_tokens: int | None = None  # the most in one turn, if the rows have `observations` that follow the turns

    @property
    def keywords(self) -> dict[str, Any]:
        on_cpu = self.device == "cpu"
        return {"max_steps": self.steps, "use_cpu": on_cpu, "bf16": not on_cpu} | self.settings


@dataclass(frozen=True)
class Peer:
    """TRL's choices that change its speed, and its result only by rounding."""

    microbatch: int  # samples, or pairs
    sampler: str = "generate"  # or "continuous" for continuous batching, or "vllm"
    checkpointing: bool = False
    dtype: str = "float32"  # of its weights
    pack_length: int | None = None  # SFT: rows are packed into sequences of so many tokens, which `microbatch` counts
    padding_free: bool = False  # SFT: the rows of a micro-batch are joined into one sequence

    @property
    def is_packed(self) -> bool:
        return self.padding_free or self.pack_length is not None

    def __str__(self) -> str:
        choices = [f"micro-batches of {self.microbatch}"]
        if self.sampler != "generate":
            choices.append(self.sampler)
        if self.pack_length:
            choices.append(f"packed to {self.pack_length} tokens")
        if self.padding_free:
            choices.append("padding-free")
        if self.checkpointing:
            choices.append("gradient checkpointing")
        if self.dtype != "float32":
            choices.append(f"{self.dtype} weights")
        return ", ".join(choices)


@dataclass(frozen=True)
class Episodes:
    """The shape of a multi-turn workload."""

    turns: int = 4
    prompt_tokens: int = 400  # with the chat template's
    turn_tokens: int = 32
    observation_tokens: int = 60  # without the chat template's

    def rows(self, problems: list[Row], prompts: int, steps: int, model: str) -> list[Row]:
        """No two rows share any text. Those of the first step, the warm-up, have a bare question and one turn."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model)
        solved = (f"{problem['question']}\n{problem['answer']}\n\n" for problem in reversed(problems))

        def next_text(tokens: int) -> str:
            ids: list[int] = []
            while len(ids) < tokens:
                ids += tokenizer.encode(next(solved), add_special_tokens=False, verbose=False)
            return tokenizer.decode(ids[:tokens])

        rows = []
        for index, problem in enumerate(problems[: steps * prompts]):
            message = {"role": "user", "content": problem["question"]}
            observations = []
            if index >= prompts:
                bare = tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
                message["content"] = f"{next_text(self.prompt_tokens - len(bare))}\n{problem['question']}"
                observations = [next_text(self.observation_tokens) for _ in range(self.turns - 1)]
            rows.append({"prompt": [message], "observations": observations})
        return rows


@dataclass(frozen=True)
class Workload:
    algorithm: str
    prompts: int  # in a step
    settings: dict[str, Any] = field(default_factory=dict)
    solved: int = 0  # problems that are shown before each question
    microbatches: tuple[int, ...] = ()  # what `--tune` tries for TRL
    peer: Peer = Peer(8)  # what it chose on a 2-core CPU with AVX2
    packed_peer: Peer | None = None  # SFT is timed against this one too
    system_tokens: int = 0  # SFT: the length of the system prompt
    episodes: Episodes | None = None

    def rows(self, data: Path, steps: int, model: str) -> list[Row]:
        if self.algorithm == "dpo":
            pairs = read_rows(data / "gsm8k_pairs.jsonl")[: self.prompts]
            return [{name: pair[name] for name in ("prompt", "chosen", "rejected")} for pair in pairs] * steps
        problems = read_rows(data / "gsm8k_train.jsonl")
        if self.episodes:
            return self.episodes.rows(problems, self.prompts, steps, model)
        if self.algorithm == "sft":
            system = {"role": "system", "content": _system_prompt(problems, self.system_tokens, model)}
            return [
                {
                    "prompt": [system, {"role": "user", "content": problem["question"]}],
                    "completion": [{"role": "assistant", "content": problem["answer"]}],
                }
                for problem in problems[: self.prompts]
            ] * steps
        shown = [
            {"role": role, "content": problem[column]}
            for problem in problems[len(problems) - self.solved :]
            for role, column in (("user", "question"), ("assistant", "answer"))
        ]
        asked = problems[: steps * self.prompts]
        return [{"prompt": [*shown, {"role": "user", "content": problem["question"]}]} for problem in asked]


PACKED = Peer(1, pack_length=1024)  # TRL's default length
PADDING_FREE = Peer(2, padding_free=True)
WORKLOADS = {
    "grpo-short": Workload("grpo", 4, SAMPLING, microbatches=(4, 8, 16), peer=Peer(4, "vllm")),
    "grpo-long": Workload("grpo", 2, SAMPLING, solved=3, microbatches=(4, 2, 1), peer=Peer(2, "vllm")),
    "agent": Workload("grpo", 2, AGENT, microbatches=(4, 2, 1), peer=Peer(1, "vllm"), episodes=Episodes()),
    "dpo": Workload("dpo", 8, microbatches=(1, 2, 4), peer=Peer(1)),
    "sft": Workload("sft", 16, SUPERVISED, microbatches=(1, 2, 4), peer=Peer(1), packed_peer=PACKED, system_tokens=300),
    "sft-unshared": Workload("sft", 16, SUPERVISED, microbatches=(2, 4, 8), peer=Peer(2), packed_peer=PADDING_FREE),
}


def _system_prompt(problems: list[Row], tokens: int, model: str) -> str:
    """The last solved problems, cut to so many tokens. An empty one keeps a template from writing its default."""
    if not tokens:
        return ""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    text = "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in problems[-20:])
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False)[:tokens])


def add_arguments(parser: argparse.ArgumentParser, data: bool = True) -> None:
    if data:
        parser.add_argument("--data", type=Path, default=Path("data"), help="the data folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub id or folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="float32 on cpu, bf16 on cuda")


def locate(model: str) -> str:
    """The trainers run in another folder."""
    return str(Path(model).absolute()) if Path(model).exists() else model


def make_job(workload: Workload, args: argparse.Namespace, steps: int) -> Job:
    rewards = [] if workload.algorithm in ("dpo", "sft") else [distinct_characters]
    rows = workload.rows(args.data, steps, args.model)
    settings = COMMON | workload.settings
    job = Job(workload.algorithm, locate(args.model), args.device, rows, workload.prompts, steps, settings, rewards)
    return replace(job, turn_tokens=workload.episodes.turn_tokens) if workload.episodes else job


def distinct_characters(completions: list[list[Row]], **_: Any) -> list[float]:
    """Hardly ever equal within a group, so that no sample can be skipped."""
    return [float(len(set(completion[0]["content"]))) for completion in completions]


def right_and_stopped(
    completions: list[list[Row]], completion_ids: list[list[int]], answer: list[int], **_: Any
) -> Any:
    from algos import demo

    return demo.right_and_stopped([turns[0]["content"] for turns in completions], completion_ids, answer)


def read_rows(path: Path) -> list[Row]:
    if not path.is_file():
        raise SystemExit(f"There is no {path}. Give its folder with --data; docs/performance.md says what it holds.")
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
