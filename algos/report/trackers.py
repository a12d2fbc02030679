"""`--report_to`: TensorBoard, Weights & Biases, trackio and MLflow, through accelerate's trackers."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from algos.base.callback import Callback
from algos.report.log_reader import Line, RunLog, values
from algos.report.options import DEFAULT_PROJECT, ReportOptions
from sharding import UserError, first_line

log = logging.getLogger("policy_zoo")


def require_trackers_installed(options: ReportOptions) -> None:
    """Refuse a tracker whose package is missing."""
    for name in options.report_to or []:
        if not getattr(find_spec(name), "origin", None):  # a folder of its logs has the same name, and no origin
            raise UserError(f"--report_to {name} needs that package: pip install {name}")


class Tracker(Callback):
    """Sends metrics under TRL's names, with `train/` or `eval/` before them.

    Args:
        name: The tracker, as `--report_to` names it.
        options: The report's flags.
        folder: The run's folder.
        logging_steps: The interval between the steps that are sent. The last step is always sent.
    """

    def __init__(self, name: str, options: ReportOptions, folder: Path, logging_steps: int) -> None:
        self._name = name
        self._logging_steps = logging_steps
        self._unsent: Line | None = None  # the newest step, which may turn out to be the last
        self._has_warned = False
        self._tracker = _start_tracker(name, options, RunLog.open(folder))

    def on_step(self, metrics: Line) -> None:
        self._unsent = metrics
        if metrics["step"] % self._logging_steps == 0:
            self._send_step()

    def on_evaluate(self, metrics: Line) -> None:
        self._send("eval", metrics)

    def close(self) -> None:
        """Send the last step, and end the tracker's run."""
        self._send_step()
        self._try(self._tracker.finish)

    def _send_step(self) -> None:
        if self._unsent:
            self._send("train", self._unsent)
        self._unsent = None

    def _send(self, prefix: str, row: Line) -> None:
        metrics = {}
        for name, value in row.items():
            is_finite_number = bool(values([row], name))
            if is_finite_number and name != "step":
                safe_name = re.sub(r"[^\w./ -]", "_", name.removeprefix("eval_"))
                metrics[f"{prefix}/{safe_name}"] = value
        self._try(lambda: self._tracker.log(metrics, step=row["step"]))

    def _try(self, call: Callable[[], object]) -> None:
        """A service that is down must not end the training."""
        try:
            call()
        except Exception as error:
            if not self._has_warned:
                log.warning("%s has missed metrics, and may miss more: %s", self._name, first_line(error))
            self._has_warned = True


def _start_tracker(name: str, options: ReportOptions, run: RunLog) -> Any:
    from accelerate import tracking

    # Both its logger and its test for rank 0 would need an Accelerator, which sets the ranks up anew.
    tracking.logger = logging.getLogger(tracking.__name__)
    run_name = options.run_name or run.folder.absolute().name
    project_from_environment = os.environ.get("WANDB_PROJECT") if name == "wandb" else None
    project = options.project or project_from_environment or DEFAULT_PROJECT
    first_step = len(run.steps) + 1 if run.steps else 0
    arguments: dict[str, dict[str, Any]] = {
        "tensorboard": {"logging_dir": run.folder, "purge_step": first_step},  # later events are of a replaced run
        "wandb": {"name": run_name, "dir": run.folder},
        "trackio": {"name": run_name} | _trackio_space(options),
        "mlflow": {"run_name": run_name},
    }
    config = {key: value if isinstance(value, int | float) else str(value)[:250] for key, value in run.config.items()}
    try:
        tracker = tracking.LOGGER_TYPE_TO_CLASS[name](name if name == "tensorboard" else project, **arguments[name])
        tracker.main_process_only = False
        with _hidden_from_the_command(options.token):
            tracker.start()
        tracker.store_init_configuration(config)
    except Exception as error:
        raise UserError(f"Cannot start {name}: {first_line(error)} Set it up, or drop --report_to.") from error
    return tracker


def _trackio_space(options: ReportOptions) -> dict[str, Any]:
    """Only the arguments that are given, so that trackio's environment variables hold for the others."""
    given = {
        "space_id": options.trackio_space_id,
        "bucket_id": options.trackio_bucket_id,
        "private": options.hub_private_repo,
    }
    return {name: value for name, value in given.items() if value is not None}


@contextmanager
def _hidden_from_the_command(secret: str | None) -> Iterator[None]:
    """Weights & Biases and trackio record the command line that they find when they start."""
    originals = (sys.argv, sys.orig_argv)
    if secret:
        sys.argv, sys.orig_argv = ([word.replace(secret, "HIDDEN") for word in words] for words in originals)
    try:
        yield
    finally:
        sys.argv, sys.orig_argv = originals
