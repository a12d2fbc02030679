"""The orders that `Dataset.shuffle` and `Dataset.train_test_split` give for a seed, for `--mixture_seed`."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from sharding import UserError

Indices = NDArray[np.int64]


def shuffled(count: int, seed: int) -> Indices:
    """The numbers below `count`, in the order of `Dataset.shuffle(seed=seed)`."""
    return np.random.default_rng(seed).permutation(count)


def train_and_test(rows: Indices, test_size: float, seed: int) -> tuple[Indices, Indices]:
    """`rows`, divided as by `Dataset.train_test_split`. From 1 on, `test_size` is a number of rows."""
    held = int(test_size) if test_size >= 1 else math.ceil(test_size * len(rows))
    if held >= len(rows):
        raise UserError(f"--test_split_size {test_size:g} of {len(rows)} rows leaves none to train on. Lower it.")
    order = rows[shuffled(len(rows), seed)]
    return order[held:], order[:held]


def groups_of(rows: Indices, row_of_group: Indices) -> Indices:
    """The indices of the groups that `rows` have become, in their order. A dropped row has none.

    Args:
        rows: Numbers of raw rows.
        row_of_group: For each group, the number of its raw row. They ascend.
    """
    starts = np.searchsorted(row_of_group, rows, side="left")
    counts = np.searchsorted(row_of_group, rows, side="right") - starts
    first_in_result = np.cumsum(counts) - counts
    return np.repeat(starts - first_in_result, counts) + np.arange(counts.sum())
