"""The Scorer: several reward functions, combined by weight."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from rewards.functions import RewardFunction
from sharding import UserError


@dataclass(frozen=True)
class Attempts:
    """One row's completions, to be scored."""

    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]
    texts: list[str]
    ids: list[list[int]]


@dataclass(frozen=True)
class Score:
    """`reward` is None if no function scored the completion."""

    reward: float | None
    by_function: dict[str, float | None]


class Scorer:
    """Calls reward functions with TRL's keywords, once for a whole batch, and sums their scores by weight."""

    def __init__(self, functions: Sequence[str | Callable[..., Any]], weights: Sequence[float] | None = None) -> None:
        self._functions: dict[str, RewardFunction] = {}
        seen: Counter[str] = Counter()
        for function in map(RewardFunction, functions):
            seen[function.name] += 1
            self._functions[function.name + (f"_{seen[function.name]}" if seen[function.name] > 1 else "")] = function
        if weights is not None and len(weights) != len(functions):
            raise UserError(
                f"--reward_weights has {len(weights)} values for {len(functions)} reward functions. Give one for each."
            )
        self._weights = dict(zip(self._functions, weights or [1.0] * len(functions), strict=True))
        self._columns: set[str] = set()

    def expect(self, columns: Collection[str]) -> None:
        """Refuse a function that needs a column outside `columns`. Where a row lacks one of them, it gets None."""
        self._columns.update(columns)
        for function in self._functions.values():
            function.check({"prompts", "completions", "completion_ids", *columns} - {"prompt"})

    def score(self, batch: Sequence[Attempts]) -> list[list[Score]]:
        """A score for each completion of each row."""
        if not batch:
            return []
        keywords = self._keywords(batch)
        results = {name: iter(function(keywords)) for name, function in self._functions.items()}
        return [self._combine([{name: next(r) for name, r in results.items()} for _ in row.texts]) for row in batch]

    def close(self) -> None:
        for function in self._functions.values():
            function.close()

    def _keywords(self, batch: Sequence[Attempts]) -> dict[str, list[Any]]:
        rows = [row for row in batch for _ in row.texts]
        names = sorted(self._columns.union(*(row.columns for row in batch)) - {"prompt"})
        return {name: [row.columns.get(name) for row in rows] for name in names} | {
            "prompts": [row.prompt for row in rows],
            "completions": [
                text if isinstance(row.prompt, str) else [{"role": "assistant", "content": text}]
                for row in batch
                for text in row.texts
            ],
            "completion_ids": [list(ids) for row in batch for ids in row.ids],
        }

    def _combine(self, group: list[dict[str, float | None]]) -> list[Score]:
        # A missing score counts as the group's mean, which gives its sample no edge either way.
        filler = {
            name: mean([value for scores in group if (value := scores[name]) is not None] or [0.0])
            for name in self._weights
        }

        def total(scores: dict[str, float | None]) -> float | None:
            given = {name: value for name, value in scores.items() if value is not None}
            return sum(self._weights[name] * value for name, value in (filler | given).items()) if given else None

        return [Score(total(scores), scores) for scores in group]
