"""The flags of the HTML report, trackers and the Hub."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sharding import FlagGroup, flag

DEFAULT_PROJECT = "policy-zoo"


@dataclass(frozen=True, kw_only=True)
class ReportOptions(FlagGroup):
    """The report, experiment trackers and the Hugging Face Hub."""

    write_report: bool = flag(True, "Keep report.html up to date")
    report_to: list[Literal["tensorboard", "wandb", "trackio", "mlflow"]] | None = flag(
        None, "Trackers to send the metrics to; by default none"
    )
    project: str | None = flag(None, f"The trackers' project, by default {DEFAULT_PROJECT}")
    run_name: str | None = flag(None, "The run's name in trackers; by default that of output_dir")
    push_to_hub: bool = flag(False, "Send the final model and its card to the Hugging Face Hub")
    hub_model_id: str | None = flag(None, "The repository on the Hub; by default named as output_dir is")
    hub_private_repo: bool | None = flag(None, "Whether a new repository is private; by default as the account has it")
