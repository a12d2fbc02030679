"""Cutting a list into batches under a budget."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def fill(items: Iterable[T], cost: Callable[[list[T]], int], budget: int) -> list[list[T]]:
    """Consecutive batches that each cost at most `budget`. An item that costs more gets a batch to itself."""
    batches: list[list[T]] = []
    for item in items:
        if batches and cost([*batches[-1], item]) <= budget:
            batches[-1].append(item)
        else:
            batches.append([item])
    return batches
