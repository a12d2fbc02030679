"""`train`, which the commands and Python programs both call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.config.flags import canonical
from algos.config.launcher import settings_for_launch
from algos.config.settings import Settings
from sharding import UserError


@dataclass(frozen=True)
class Result:
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl
    output_dir: Path


def train(algorithm: Algorithm, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """Train a model, and save it with its logs in `output_dir`.

    The keywords are the command line's flags. `model` may also be a model object, which is trained in place,
    `tokenizer` a tokenizer, `dataset` and `eval_dataset` a `datasets.Dataset` or a list of dicts, and `reward_funcs`
    functions. Raises `UserError` for a fault in the settings, data or rewards, `FloatingPointError` if the run
    diverges, and `RunError` if a server or another rank fails.
    Under a launcher, every rank calls it with the same arguments.
    """
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"train() takes an algorithm such as GRPO(), not {algorithm!r}.")
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise UserError("`callbacks` takes a list of algos.Callback objects; docs/reports.md has its methods.")
    settings = canonical(settings, type(algorithm), Settings)
    if own := {field.name: settings.pop(field.name) for field in fields(algorithm) if field.name in settings}:
        algorithm = replace(algorithm, **own)
    checked = settings_for_launch(settings)
    if algorithm.needs_rewards != bool(checked.reward_funcs):
        remedy = "needs --reward_funcs, such as `accuracy`" if algorithm.needs_rewards else "takes no --reward_funcs"
        raise UserError(f"{type(algorithm).__name__} {remedy}.")

    from algos.loop.start import run

    return Result(*run(algorithm, checked, callbacks))
