"""How one line of metrics.jsonl holds the evaluation of several sets: as `eval_NAME_metric`, like transformers."""

from __future__ import annotations

import re
from typing import Any


def metric_prefix(set_name: str) -> str:
    """What stands between `eval_` and the name of a set's metric. A set without a name has nothing there."""
    return f"{set_name}_" if set_name else ""


def split_by_set(evaluation: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each set in the line `evaluation`, the line that it would have had alone. A single set's name is empty."""
    timed = [match[1] for key in evaluation if (match := re.fullmatch(r"eval_(.+)_runtime", key))]
    names = [name for name in timed if f"eval_{name}_rows" in evaluation]  # a user's metric may end in `_runtime` too
    sets = {name: {"step": evaluation["step"]} for name in names}
    for key, value in evaluation.items():
        if key in ("step", "eval_runtime"):
            continue
        owners = [name for name in names if key.startswith(f"eval_{name}_")]
        if not owners:
            return {"": evaluation}
        owner = max(owners, key=len)  # `math_hard`, and not `math`
        sets[owner]["eval_" + key.removeprefix(f"eval_{owner}_")] = value
    return sets or {"": evaluation}


def unscored_rows(evaluation: dict[str, Any]) -> str | None:
    """In words, how many rows of one set lack a score in the figures of `evaluation`. None if all have theirs."""
    count = evaluation.get("eval_unscored_rows")
    return f"{count} of {evaluation['eval_rows']} rows not fully scored" if count else None
