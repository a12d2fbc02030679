"""The flags of the HTML report, trackers and the Hub."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from sharding import FlagGroup, UserError, flag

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
    trackio_space_id: str | None = flag(None, "A Space on the Hub that trackio logs to; by default it logs locally")
    trackio_bucket_id: str | None = flag(None, "The bucket that holds that Space's data; by default trackio picks one")
    push_to_hub: bool = flag(False, "Send the final model and its card to the Hugging Face Hub")
    hub_model_id: str | None = flag(None, "The repository on the Hub; by default named as output_dir is")
    hub_private_repo: bool | None = flag(None, "Whether a new repository is private; by default as the account has it")
    hub_revision: str | None = flag(None, "The branch to push to, which is made if need be; by default main")
    hub_token: str | None = flag(None, "The token to push with, which is never stored; by default the login's")
    token: str | None = field(default=None, repr=False)  # `hub_token` moves here, as every flag is stored and shown

    def __post_init__(self) -> None:
        given = self.hub_token
        object.__setattr__(self, "hub_token", None)
        super().__post_init__()
        if given is None:
            return
        # An HTTP client would quote a token that cannot stand in a header.
        if not (isinstance(given, str) and re.fullmatch(r"[!-~]+", given.strip())):
            raise UserError("--hub_token must be one word of ASCII, such as hf_abc. Copy it again, or set HF_TOKEN.")
        object.__setattr__(self, "token", given.strip())
