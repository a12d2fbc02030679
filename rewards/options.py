"""The flags of the Scorer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rewards.inputs import InputFormat
from sharding import FlagGroup, flag

DEFAULT_TIMEOUT = 300.0
DEFAULT_RETRY_SECONDS = 120.0  # twice the window in which most APIs count requests


@dataclass(frozen=True, kw_only=True)
class RewardOptions(FlagGroup):
    """Reward functions and reward models."""

    reward_funcs: list[Any] = flag([], "Each is a built-in name, file.py:function, module.function or a reward model")
    reward_weights: list[float] | None = flag(
        None, "A weight for each reward; by default 1", minimum=-(10**12), maximum=10**12
    )
    reward_kwargs: dict[str, Any] | None = flag(
        None, 'Arguments for the functions that name them, such as {"pattern": "A.*"}'
    )
    reward_input_format: InputFormat = flag(
        "auto",
        "Whether functions get prompts and completions as text or as messages; with auto, as the row's prompt is",
    )
    reward_per_group: list[str] | None = flag(
        None, "The reward functions to call on each group as soon as it is sampled, as if they had @rewards.per_group"
    )
    reward_timeout: float | None = flag(
        None,
        f"Seconds that a call in a worker process may take, by default {DEFAULT_TIMEOUT:g}",
        above=0,
        maximum=10**6,
    )
    reward_retry_seconds: float = flag(
        DEFAULT_RETRY_SECONDS,
        "How long to wait for a reward that is down, such as a rate-limited judge, before the run stops",
        minimum=0,
        maximum=86_400,
    )
    reward_workers: int | None = flag(
        None, "Worker processes in each rank; with 0, rewards run in the training process", minimum=0, maximum=1024
    )
    reward_model_label: str | None = flag(
        None, "The label of a classifier whose probability is the reward; by default the one called positive"
    )
