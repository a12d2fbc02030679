"""`--report_to`, through accelerate's trackers."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from algos.base.callback import Callback
from algos.config.settings import Settings
from algos.report.record import Line, Record, values
from sharding import UserError
from sharding.errors import first_line

log = logging.getLogger("policy_zoo")


def require_installed(settings: Settings) -> None:
    for name in settings.report_to or []:
        if not getattr(find_spec(name), "origin", None):  # a folder of its logs has the name too
            raise UserError(f"--report_to {name} needs that package: pip install {name}")


class Tracker(Callback):
    """Metrics go under TRL's names, with `train/` or `eval/` before them."""

    def __init__(self, name: str, settings: Settings, folder: Path) -> None:
        from accelerate import tracking

        # Both its logger and its test for the first rank would need an Accelerator, which sets the ranks up anew.
        tracking.logger = logging.getLogger(tracking.__name__)
        self.name, self.every = name, settings.logging_steps
        self._unsent: Line | None = None  # the newest step, which may turn out to be the last
        record, run = Record.open(folder), settings.run_name or folder.absolute().name
        project = settings.project or (name == "wandb" and os.environ.get("WANDB_PROJECT")) or "policy-zoo"
        options: dict[str, dict[str, Any]] = {
            # Events from beyond the step that this run starts at are of a run that it replaces.
            "tensorboard": {"logging_dir": folder, "purge_step": len(record.steps) + 1 if record.steps else 0},
            "wandb": {"name": run, "dir": folder},
            "trackio": {"name": run},
            "mlflow": {"run_name": run},
        }
        config = {key: x if isinstance(x, int | float) else str(x)[:250] for key, x in record.config.items()}
        try:
            kind = tracking.LOGGER_TYPE_TO_CLASS[name]
            self.tracker = kind(name if name == "tensorboard" else project, **options[name])
            self.tracker.main_process_only = False
            self.tracker.start()
            self.tracker.store_init_configuration(config)
        except Exception as error:
            raise UserError(f"Cannot start {name}: {first_line(error)} Set it up, or drop --report_to.") from error
        self._warned = False

    def on_step(self, metrics: Line) -> None:
        self._unsent = metrics
        if metrics["step"] % self.every == 0:
            self._send_step()

    def on_evaluate(self, metrics: Line) -> None:
        self._log("eval", metrics)

    def close(self) -> None:
        self._send_step()
        self._attempt(self.tracker.finish)

    def _send_step(self) -> None:
        if self._unsent:
            self._log("train", self._unsent)
        self._unsent = None

    def _log(self, kind: str, row: Line) -> None:
        names = {name: re.sub(r"[^\w./ -]", "_", name.removeprefix("eval_")) for name in row if values([row], name)}
        sent = {f"{kind}/{safe}": row[name] for name, safe in names.items() if name != "step"}
        self._attempt(lambda: self.tracker.log(sent, step=row["step"]))

    def _attempt(self, call: Callable[[], object]) -> None:
        """A service that is down must not end the training."""
        try:
            call()
        except Exception as error:
            if not self._warned:
                log.warning("%s has missed metrics, and may miss more: %s", self.name, first_line(error))
            self._warned = True
