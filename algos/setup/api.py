"""`train`, which the commands and Python programs both call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.callback import Callback
from algos.config.python_call import read_call
from algos.config.resolution import check_settings
from algos.config.settings import Settings
from algos.setup.named_callbacks import load_callbacks
from sharding import UserError, importing_files_once


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        metrics: The rows of metrics.jsonl: one for each step, and one for each evaluation.
        output_dir: The folder with the model and the logs.
    """

    metrics: list[dict[str, Any]]
    output_dir: Path


def train(
    algorithm: Algorithm,
    *,
    config: str | os.PathLike[str] | None = None,
    args: Any = None,
    callbacks: Sequence[Callback | str] = (),
    **settings: Any,
) -> Result:
    """Train a model, and save it with its logs in `output_dir`.

    Under a launcher, every rank calls it with the same arguments. `args` overrides `config`. A flag that is set in
    `algorithm` overrides both, and `settings` override everything.

    Args:
        algorithm: An instance of an `Algorithm`, with its own flags set.
        config: A YAML file, as `--config` takes it.
        args: One of TRL's config objects, or a dict of settings.
        callbacks: They are called as the run goes on. Each is a `Callback`, or its class as `file.py:Class`.
        settings: The shared flags. One of the algorithm's own is accepted too, and overrides its value there.
            Here `model` may also be a model object, which is trained in place, `tokenizer` a tokenizer, `dataset`
            and `eval_dataset` a `datasets.Dataset` or a list of dicts, `reward_funcs` and `tools` functions, and
            `environment` a class. TRL's `processing_class`, `train_dataset`, `peft_config` and `environment_factory`
            work as they do there.

    Raises:
        UserError: For a fault in the settings, data or rewards.
        FloatingPointError: If the run diverges.
        RunError: If a server or another rank fails.
    """
    if not isinstance(algorithm, Algorithm):
        example = f", such as {algorithm.__name__}()" if isinstance(algorithm, type) else ""
        raise UserError(f"train() takes an instance of an Algorithm{example}, not {algorithm!r}.")
    callbacks = [callbacks] if isinstance(callbacks, str) else callbacks or ()
    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback | str) for callback in callbacks):
        raise UserError("`callbacks` takes a list of algos.Callback objects; docs/reports.md has its methods.")

    names = [callback for callback in callbacks if isinstance(callback, str)]
    values = read_call(algorithm, config, args, settings | ({"callbacks": names} if names else {}))
    objects = [callback for callback in callbacks if isinstance(callback, Callback)]
    return run(*check_settings(algorithm, values), objects)


def run(algorithm: Algorithm, settings: Settings, callbacks: Sequence[Callback] = ()) -> Result:
    """Train with `settings` that have been checked. The callbacks that they name come after `callbacks`."""
    # A reward or a callback may leave the process in another folder.
    with chdir(Path.cwd()), importing_files_once():
        callbacks = [*callbacks, *load_callbacks(settings.run.callbacks or [])]

        from algos.setup.stages import set_up_and_train  # only now, as it imports torch

        metrics, output_dir = set_up_and_train(algorithm, settings, callbacks)
    return Result(metrics, Path(settings.output.output_dir or output_dir).expanduser())
