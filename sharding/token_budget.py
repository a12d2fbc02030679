"""Splitting a list into batches that each fit a budget, such as a number of tokens."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def batch_by_budget(items: Iterable[T], cost: Callable[[list[T]], int], budget: int) -> list[list[T]]:
    """Split `items`, in order, into batches with `cost(batch) <= budget`. An item over budget is a batch by itself."""
    batches: list[list[T]] = []
    for item in items:
        if batches and cost([*batches[-1], item]) <= budget:
            batches[-1].append(item)
        else:
            batches.append([item])
    return batches
