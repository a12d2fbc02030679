"""Which evaluation is the best, by `--metric_for_best_model`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any


def evaluation_metric(name: str) -> str:
    """A metric's key in an evaluation's row. `name` may have the `eval_` prefix already."""
    return "eval_" + name.removeprefix("eval_")


def best_of(rows: Iterable[dict[str, Any]], name: str, greater_is_better: bool | None) -> dict[str, Any] | None:
    """The evaluation with the best metric `name`, and of equals the first. Step 0 is not a candidate."""
    metric = evaluation_metric(name)
    if greater_is_better is None:
        greater_is_better = not metric.endswith("loss")
    candidates = [row for row in rows if row["step"] and row.get(metric) is not None and not math.isnan(row[metric])]
    choose = max if greater_is_better else min
    return choose(candidates, key=lambda row: row[metric], default=None)
