"""`train`, which the commands and Python programs both call."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.config.flag_schema import FlagSchema
from algos.config.launcher import settings_for_launch
from sharding import UserError


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        metrics: The rows of metrics.jsonl: one for each step, and one for each evaluation.
        output_dir: The folder with the model and the logs.
    """

    metrics: list[dict[str, Any]]
    output_dir: Path


def train(algorithm: Algorithm, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """Train a model, and save it with its logs in `output_dir`.

    Under a launcher, every rank calls it with the same arguments.

    Args:
        algorithm: An instance of an `Algorithm`, with its own flags set.
        callbacks: They are called as the run goes on.
        settings: The shared flags. One of the algorithm's own is accepted too, and overrides its value there.
            Here `model` may also be a model object, which is trained in place, `tokenizer` a tokenizer, `dataset`
            and `eval_dataset` a `datasets.Dataset` or a list of dicts, and `reward_funcs` functions.

    Raises:
        UserError: For a fault in the settings, data or rewards.
        FloatingPointError: If the run diverges.
        RunError: If a server or another rank fails.
    """
    if not isinstance(algorithm, Algorithm):
        example = f", such as {algorithm.__name__}()" if isinstance(algorithm, type) else ""
        raise UserError(f"train() takes an instance of an Algorithm{example}, not {algorithm!r}.")
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise UserError("`callbacks` takes a list of algos.Callback objects; docs/reports.md has its methods.")

    schema = FlagSchema(type(algorithm), settings)
    values = schema.canonical(settings)
    algorithm_values = {name: values.pop(name) for name in schema.algorithm_flags & values.keys()}
    if algorithm_values:
        algorithm = replace(algorithm, **algorithm_values)
    if not algorithm.trains and values.get("dataset_name") is None:
        values["dataset_name"] = values.pop("eval_dataset", None)
    checked = settings_for_launch(values, schema.groups, algorithm.flag_defaults)
    has_rewards = bool(checked.rewards.reward_funcs)
    if algorithm.needs_rewards and not has_rewards:
        raise UserError(f"{type(algorithm).__name__} needs --reward_funcs, such as `accuracy`.")
    if has_rewards and not (algorithm.needs_rewards or algorithm.accepts_rewards):
        raise UserError(f"{type(algorithm).__name__} takes no --reward_funcs.")

    from algos.setup.stages import set_up_and_train  # only now, as it imports torch

    with chdir(Path.cwd()):  # a reward or a callback may leave the process in another folder
        metrics, output_dir = set_up_and_train(algorithm, checked, callbacks)
    return Result(metrics, Path(checked.output.output_dir or output_dir).expanduser())
