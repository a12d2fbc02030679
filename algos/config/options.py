"""The flags that set-up itself reads: which model to train, and how to fit it into memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from rollout import RolloutOptions
from sharding import FlagGroup, UserError, checked_init_kwargs, flag, model_source


@dataclass(frozen=True, kw_only=True)
class RunOptions(FlagGroup):
    """The model to train, and the callbacks."""

    model_name_or_path: Any = flag(None, "Hub id or folder of a model or a LoRA adapter", alias="model")
    tokenizer_name_or_path: Any = flag(
        None, "Hub id or folder of the tokenizer; by default the model's own", alias="tokenizer"
    )
    model_revision: str | None = flag(None, "The model's branch, tag or commit on the Hub; its tokenizer's too")
    model_init_kwargs: dict[str, Any] | None = flag(
        None, "Arguments for from_pretrained as JSON, such as values of the model's config"
    )
    trust_remote_code: bool = flag(False, "Let the run's models and tokenizers execute the code in their repositories")
    callbacks: list[str] | None = flag(None, "Callbacks to run, each as file.py:Class or module:Class")
    check: bool = flag(False, "Check settings, data and rewards without loading weights, and exit")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_name_or_path is None:
            raise UserError("--model_name_or_path is missing. Give a path or a Hub id.")
        init_kwargs = checked_init_kwargs(self.model_init_kwargs, "--model_init_kwargs")
        source = model_source(self.model_name_or_path, self.model_revision, init_kwargs)  # a str that carries both
        object.__setattr__(self, "model_init_kwargs", init_kwargs)
        object.__setattr__(self, "model_name_or_path", source)
        if isinstance(source, str) and self.tokenizer_name_or_path == source:
            object.__setattr__(self, "tokenizer_name_or_path", source)


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(FlagGroup):
    """Memory. These flags change the result only by rounding."""

    max_tokens_per_microbatch: int | None = flag(
        None,
        f"Bounds a rank's memory in training; by default {RolloutOptions.max_tokens_per_microbatch}, or to fit the GPU",
        minimum=1,
        maximum=10**9,
    )
    max_sequences_in_flight: int | None = flag(
        None,
        f"Bounds memory in sampling; by default {RolloutOptions.max_sequences_in_flight}, or sized for the GPU",
        minimum=1,
        maximum=10**6,
    )
    num_gpus: int | None = flag(
        None, "With --check, plan the run for this many GPUs, on any machine", minimum=1, maximum=10**6
    )
    gpu_memory: float | None = flag(
        None, "The GB of each GPU to plan for; by default the card's, or with --num_gpus 80", above=0, maximum=10**4
    )
    logprob_path: Literal["auto", "packed", "plain"] = flag(
        "auto", "packed computes a prompt once for all its completions, and plain once for each"
    )
