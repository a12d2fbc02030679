"""What `--check` prints. It loads no weights."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from algos.loop.data import Data
from algos.loop.memory import Memory
from algos.loop.schedule import Schedule
from rewards import Scorer
from rewards.answers import gold_of
from rewards.attempts import Attempts, Progress

_TRIED_ROWS = 8
_WRONG = "The answer is 918273645."


def show(lines: Sequence[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _percentiles(lengths: Sequence[int]) -> str:
    values = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest")
    return ", ".join(f"{name} {x}" for name, x in zip(("min", "p50", "p90", "p99", "max"), values, strict=True))


def describe(data: Data, schedule: Schedule, memory: Memory) -> Iterator[str]:
    for intake in data.intakes:
        yield f"The {intake.what} data: {intake.read} rows read, {len(intake.lengths)} kept."
        yield from (f"  Dropped {report}." for report in intake.drops)
        yield f"  {intake.layout}"
        yield f"  Prompt tokens: {_percentiles(intake.prompt_lengths)}"
        if intake.lengths != intake.prompt_lengths:
            yield f"  With the longer answer: {_percentiles(intake.lengths)}"
    first, decode = data.train[0], data.encoder.tokenizer.decode
    yield f"The first prompt, as the model sees it: {decode(first.prompt_ids)!r}"
    yield from (f"  Answer {n}: {decode(completion.ids)!r}" for n, completion in enumerate(first.completions, 1))
    yield (
        f"Steps: {schedule.steps}, of {schedule.prompts_per_step} rows each. "
        f"{len(data.train)} rows to train on, {len(data.held_out)} to evaluate on."
    )
    estimate = memory.planner.estimate(memory.plan)
    names = ("weights", "reference", "gradients", "optimizer", "activations", "sampling")
    listed = ", ".join(f"{name} {getattr(estimate, name) / 1e9:.2f}" for name in names if getattr(estimate, name))
    ranks = memory.sharder.ranks.size
    yield f"Memory, a rough estimate for each of {ranks} rank(s): {estimate.peak / 1e9:.1f} GB ({listed})."
    yield f"  That is the peak with {memory.flags(memory.plan)}."


def try_rewards(data: Data, scorer: Scorer) -> Iterator[str]:
    """Each function on the first rows' gold answers, and on a wrong one."""
    rows = data.train[:_TRIED_ROWS]
    golds = [gold_of(row.columns) for row in rows]
    kind = "gold answers" if any(gold is not None for gold in golds) else "a stand-in answer (no column has a gold)"
    batch = []
    for row, gold in zip(rows, golds, strict=True):
        texts = ["Here is a short reply, which tries to be of help." if gold is None else str(gold), _WRONG]
        ids = [data.encoder.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        batch.append(Attempts(row.prompt, row.columns, texts, ids, row.where))
    groups = scorer.score(batch, Progress()).by_row
    for name in scorer.names:
        if name not in groups[0][0].by_function:
            yield f"The reward {name} is a model, whose weights are not loaded here, so it was not tried."
            continue
        right, wrong = ([group[side].by_function[name] for group in groups] for side in (0, 1))
        yield f"The reward {name}, on {len(rows)} rows: {_mean(right)} for {kind}, {_mean(wrong)} for a wrong one."
        if right == wrong:
            yield f"Warning: {name} gives both the same score. Unless it judges only form, check what it reads."


def _mean(scores: list[float | None]) -> str:
    given = [score for score in scores if score is not None]
    return f"{fmean(given):.3g}" if given else "no score"
