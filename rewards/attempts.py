"""What is scored, and scoring it so that one completion's failure costs the others nothing."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rewards.functions import Outcome

MAX_TIMEOUTS = 3  # of single completions in a row, after which the rest of a batch is given up
RETRY_SECONDS = 900  # for a batch, which keeps it within the time that other ranks wait


@dataclass(frozen=True)
class Attempts:
    """One row's completions, to be scored."""

    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]
    where: str = "a row"


@dataclass(frozen=True)
class Progress:
    """What a function gets as `trainer_state`."""

    global_step: int = 0  # the steps that are done
    max_steps: int = 1
    epoch: float = 0.0


@dataclass
class Results:
    """One reward's results for some completions, in their order."""

    scores: list[float | None] = field(default_factory=list)
    extras: list[dict[str, Any]] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)  # where, and how
    metrics: list[tuple[str, float, int]] = field(default_factory=list)  # with the completions that each stands for
    retried: str | None = None  # how a call failed that was then split

    def add(self, outcome: Outcome, where: str) -> None:
        count = len(outcome.scores)
        self.scores += outcome.scores
        self.extras += [{name: values[index] for name, values in outcome.extras.items()} for index in range(count)]
        self.failures += [(where, outcome.failure)] * count if outcome.failure else []
        self.metrics += [(name, value, count) for name, value in outcome.metrics]

    @classmethod
    def joined(cls, parts: Sequence[Results]) -> Results:
        lists = {name: [x for part in parts for x in getattr(part, name)] for name in vars(cls()) if name != "retried"}
        return cls(**lists, retried=next((part.retried for part in parts if part.retried), None))


def keywords(batch: Sequence[Attempts], columns: Collection[str], progress: Progress) -> dict[str, Any]:
    """TRL's, each a list with an entry for each completion. They are copies, which a function may change."""
    rows = [row for row in copy.deepcopy(batch) for _ in row.texts]
    names = sorted({*columns, *(name for row in batch for name in row.columns)} - {"prompt"})
    return {name: [row.columns.get(name) for row in rows] for name in names} | {
        "prompts": [row.prompt for row in rows],
        "completions": [
            text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
            for row in batch
            for text in row.texts
        ],
        "completion_ids": [list(ids) for row in batch for ids in row.ids],
        "trainer_state": progress,
    }


def isolating(call: Callable[[Sequence[Attempts]], Outcome], batch: Sequence[Attempts]) -> Results:
    """A call that fails is made again for each row, then for each completion, and last for a row's survivors."""
    results = Results()
    if not batch:
        return results
    if not (whole := call(batch)).failure:
        results.add(whole, batch[0].where)
        return results
    results.retried, deadline, timeouts = whole.failure, time.monotonic() + RETRY_SECONDS, 0

    def again(row: Attempts, places: Sequence[int]) -> Outcome:
        nonlocal timeouts
        if timeouts >= MAX_TIMEOUTS or time.monotonic() > deadline:
            return replace(whole, scores=[None] * len(places))
        outcome = call([replace(row, texts=[row.texts[i] for i in places], ids=[row.ids[i] for i in places])])
        timeouts = timeouts + (len(places) == 1) if outcome.timed_out else 0
        return outcome

    for row in batch:
        every = range(len(row.texts))
        if len(batch) > 1 and not (outcome := again(row, every)).failure:
            results.add(outcome, row.where)
            continue
        singles = [again(row, [place]) for place in every]
        survivors = [place for place in every if not singles[place].failure]
        # A function may compare a row's completions with each other.
        if 1 < len(survivors) < len(every) and not (together := again(row, survivors)).failure:
            for index, place in enumerate(survivors):
                extras = {name: [values[index]] for name, values in together.extras.items()}
                singles[place] = replace(together, scores=[together.scores[index]], extras=extras)
        for outcome in singles:
            results.add(outcome, row.where)
    return results
