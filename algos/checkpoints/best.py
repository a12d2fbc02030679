"""Which evaluation is the best."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any


def evaluation_metric(name: str) -> str:
    return "eval_" + name.removeprefix("eval_")


def best_of(rows: Iterable[dict[str, Any]], name: str, greater_is_better: bool | None) -> dict[str, Any] | None:
    """The first of equals. The model before training is not a candidate."""
    metric = evaluation_metric(name)
    greater = not metric.endswith("loss") if greater_is_better is None else greater_is_better
    candidates = [row for row in rows if row["step"] and row.get(metric) is not None and not math.isnan(row[metric])]
    return (max if greater else min)(candidates, key=lambda row: row[metric], default=None)
