"""The flags of `output_dir`, its logs and its checkpoints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from sharding import FlagGroup, UserError, flag

_RESUME_SWITCHES = {"true": True, "yes": True, "on": True, "false": None, "no": None, "off": None, "none": None}


def settle_interval(options: FlagGroup, name: str) -> None:
    """Make the flag `name` of `options` an int, unless it is a share of the run."""
    value = getattr(options, name)
    if value is None or 0 < value < 1:
        return
    if value != int(value):
        raise UserError(f"--{name} must be a whole number, or below 1 a share of the run, not {value}.")
    object.__setattr__(options, name, int(value))


@dataclass(frozen=True, kw_only=True)
class OutputOptions(FlagGroup):
    """The output folder and the logs."""

    output_dir: str | None = flag(None, "Where the model, logs and checkpoints go; by default a new folder in runs/")
    overwrite_output_dir: bool = flag(False, "Replace an earlier run in output_dir")
    save_dtype: Literal["float32", "bfloat16", "float16"] = flag("float32", "The final model's dtype")
    logging_steps: float = flag(
        10, "Steps between lines in the terminal and in trackers, or a share; metrics.jsonl has every step", above=0
    )
    log_completions: bool = flag(True, "Write the samples to completions.jsonl")
    log_completions_steps: int = flag(1, "Write one batch of samples in this many", minimum=1)
    disable_tqdm: bool = flag(False, "Hide the progress bar")

    def __post_init__(self) -> None:
        super().__post_init__()
        settle_interval(self, "logging_steps")


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(FlagGroup):
    """Checkpoints and resuming."""

    save_strategy: Literal["steps", "epoch", "best", "no"] = flag(
        "steps",
        "Save every save_steps, after each epoch, only after the best evaluations, or not",
        synonyms={"false": "no"},
    )
    save_steps: float = flag(
        500, "Steps between checkpoints, or below 1 a share of the run; 0 is off", minimum=0, synonyms={"none": "0"}
    )
    save_total_limit: int | None = flag(
        None, "Keep this many checkpoints, or with 0 all; the newest and the best always stay", minimum=0
    )
    resume_from_checkpoint: Any = flag(
        None, "A checkpoint to resume from; with no value, the newest in output_dir if it has any"
    )
    metric_for_best_model: str | None = flag(None, "Keep the checkpoint of the best evaluation by this metric")
    greater_is_better: bool | None = flag(
        None, "Whether that metric should be high; by default yes, unless its name ends in loss"
    )
    load_best_model_at_end: bool = flag(False, "Make the best checkpoint the final model")

    def __post_init__(self) -> None:
        super().__post_init__()
        settle_interval(self, "save_steps")
        if self.save_strategy == "best" and not self.metric_for_best_model:
            raise UserError("--save_strategy best needs --metric_for_best_model, such as reward or loss.")
        given = str(self.resume_from_checkpoint)
        path_or_switch = _RESUME_SWITCHES.get(given.lower(), given)
        object.__setattr__(self, "resume_from_checkpoint", path_or_switch)
        if self.load_best_model_at_end and not self.metric_for_best_model:
            raise UserError("--load_best_model_at_end needs --metric_for_best_model, such as reward or loss.")
