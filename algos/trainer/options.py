"""The flags of the training loop: its schedule, the reference model, importance sampling and evaluation."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from algos.outputs.options import settle_interval
from sharding import FlagGroup, UserError, flag

SchedulerType = Literal[
    "linear",
    "cosine",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "warmup_stable_decay",
]
_SCHEDULES_THAT_FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")
CorrectionMode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
_TRLS_MODE: CorrectionMode = "sequence_mask"
_STALE_MODE: CorrectionMode = "token_truncate"  # on long stale samples, a sequence's weight is nearly always near 0

DEFAULT_PROMPTS_PER_STEP = 8
TRL_BATCH_SIZE_FLAGS = frozenset({"per_device_train_batch_size", "gradient_accumulation_steps"})
OWN_BATCH_SIZE_FLAGS = frozenset({"prompts_per_step", "completions_per_step"})
EVAL_CHUNK_ROWS_PER_RANK = 1024  # several times what a sampler has in flight, so that it stays full

MAX_STEPS = 10**9
MAX_STEP_SAMPLES = 2**20  # every rank holds all of a step's samples, as Python objects


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(FlagGroup):
    """The batch size, the run's length and the learning rate."""

    prompts_per_step: int | None = flag(
        None,
        f"Rows in one optimizer step, over all ranks; by default {DEFAULT_PROMPTS_PER_STEP}",
        minimum=1,
        maximum=MAX_STEP_SAMPLES,
    )
    per_device_train_batch_size: int | None = flag(
        None, "TRL's way to set prompts_per_step", minimum=1, maximum=MAX_STEP_SAMPLES
    )
    gradient_accumulation_steps: int | None = flag(
        None, "TRL's way to set prompts_per_step", minimum=1, maximum=MAX_STEP_SAMPLES
    )
    completions_per_step: int | None = flag(
        None,
        "In place of prompts_per_step, for a step that is no whole number of groups",
        minimum=1,
        maximum=MAX_STEP_SAMPLES,
    )
    generation_batch_size: int | None = flag(
        None,
        "Completions that are sampled at a time, over all ranks; by default one step's",
        minimum=1,
        maximum=MAX_STEP_SAMPLES,
    )
    steps_per_generation: int | None = flag(
        None,
        "The same as a multiple of per_device_train_batch_size on all ranks, or else of a step",
        minimum=1,
        maximum=MAX_STEP_SAMPLES,
    )
    dataloader_drop_last: bool | None = flag(
        None, "Skip an epoch's last rows if they fill no batch; by default only if TRL's flags size a generation"
    )
    drop_last_multiple: int | None = flag(
        None, "The rows in a batch for dataloader_drop_last; by default as in TRL", minimum=1, maximum=MAX_STEP_SAMPLES
    )
    data_seed: int | None = flag(
        None,
        "Shuffle the rows as TRL does with this seed; by default their order follows from seed",
        minimum=0,
        maximum=2**63 - 1,
    )
    max_steps: int = flag(-1, "Optimizer steps; -1 leaves it to num_train_epochs", minimum=-1, maximum=MAX_STEPS)
    num_train_epochs: float = flag(3.0, "Passes over the data", above=0, maximum=MAX_STEPS)
    learning_rate: float = flag(1e-6, "The peak learning rate", minimum=0, maximum=1e30)
    lr_scheduler_type: SchedulerType = flag("linear", "The learning-rate schedule")
    lr_scheduler_kwargs: dict[str, Any] | None = flag(
        None, """Its arguments in transformers, such as '{"min_lr_rate": 0.1}'"""
    )
    warmup_steps: float = flag(0.0, "Warm-up steps, or below 1 a share of the run", minimum=0, maximum=MAX_STEPS)
    router_aux_loss_coef: float = flag(
        0.0, "Weight of a mixture of experts' load-balancing loss", minimum=0, maximum=10**6
    )

    def __post_init__(self) -> None:
        if self.lr_scheduler_type in _SCHEDULES_THAT_FOLLOW_A_METRIC:
            raise UserError(
                f"--lr_scheduler_type {self.lr_scheduler_type} follows a metric, and here the learning rate is a "
                "function of the step. Use another, such as cosine_with_min_lr."
            )
        super().__post_init__()
        if self.max_steps == 0:
            raise UserError("--max_steps must be at least 1, or -1 to leave it to --num_train_epochs.")
        in_trls_flags = self.per_device_train_batch_size or self.gradient_accumulation_steps
        if self.prompts_per_step and self.completions_per_step:
            raise UserError("--prompts_per_step sets the size of a step, and so does --completions_per_step. Use one.")
        if in_trls_flags and (self.prompts_per_step or self.completions_per_step):
            own_flag = "--prompts_per_step" if self.prompts_per_step else "--completions_per_step"
            raise UserError(
                f"{own_flag} sets the size of a step, and so do --per_device_train_batch_size and "
                "--gradient_accumulation_steps. Use one way. For memory, set --max_tokens_per_microbatch."
            )
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            warnings.warn(
                "The constant schedule has no warm-up, as in TRL. Use --lr_scheduler_type constant_with_warmup.",
                stacklevel=4,
            )
            object.__setattr__(self, "warmup_steps", 0.0)  # so that a copy does not warn again
        if self.lr_scheduler_kwargs:
            kwargs = {key: _number_if_it_is_one(value) for key, value in self.lr_scheduler_kwargs.items()}
            object.__setattr__(self, "lr_scheduler_kwargs", kwargs)

    def step_completions(self, num_generations: int) -> int:
        """The completions in a step, once TRL's sizes are settled, with `num_generations` for each row."""
        return self.completions_per_step or (self.prompts_per_step or DEFAULT_PROMPTS_PER_STEP) * num_generations

    def batch_rows(self, num_generations: int) -> int:
        """The rows that are drawn and sampled at a time, likewise."""
        return (self.generation_batch_size or self.step_completions(num_generations)) // num_generations


def _number_if_it_is_one(value: Any) -> Any:
    """YAML 1.1 reads `1e-6` as text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(FlagGroup):
    """The reference model."""

    ref_model: Any = flag(None, "Hub id or folder of the reference; by default the policy as training began")
    sync_ref_model: bool = flag(False, "Move the reference towards the policy during the run")
    ref_model_sync_steps: int = flag(512, "Steps between those moves", minimum=1)
    ref_model_mixup_alpha: float = flag(0.6, "The policy's share in the moved reference", minimum=0, maximum=1)


@dataclass(frozen=True, kw_only=True)
class ImportanceSamplingOptions(FlagGroup):
    """Correcting for a sampler whose log-probs differ from the trainer's."""

    vllm_importance_sampling_correction: bool = flag(
        True, "Weight samples by the trainer's probability / the sampler's"
    )
    vllm_importance_sampling_mode: CorrectionMode | None = flag(
        None,
        "A weight for each token or each sequence; one out of bounds is truncated or masked. By default "
        f"{_TRLS_MODE}, or {_STALE_MODE} with max_staleness",
    )
    vllm_importance_sampling_clip_min: float | None = flag(None, "The weights' lower bound", minimum=0, maximum=1)
    vllm_importance_sampling_clip_max: float | None = flag(
        3.0, "The weights' upper bound; `none` is off", minimum=1, maximum=1e30, alias="vllm_importance_sampling_cap"
    )
    max_sampling_logp_difference: float = flag(
        0.2, "Stop if the sampler's log-probs are further than this from the trainer's on average; 0 is off", minimum=0
    )

    def with_default_mode(self, max_staleness: int, stored: CorrectionMode | None = None) -> Self:
        """These options with a mode: the user's, or else the one `stored` in a checkpoint, or else the default."""
        default = _STALE_MODE if max_staleness else _TRLS_MODE
        return replace(self, vllm_importance_sampling_mode=self.vllm_importance_sampling_mode or stored or default)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(FlagGroup):
    """Evaluation during training."""

    eval_strategy: Literal["auto", "no", "steps", "epoch"] = flag(
        "auto",
        "When to evaluate besides the start and the end; auto is every eval_steps, if that is given",
        synonyms={"false": "no"},
    )
    eval_steps: float | None = flag(None, "Steps between evaluations, or below 1 a share of the run", above=0)
    eval_delay: float = flag(
        0.0,
        "Skip the evaluations within so many steps, or epochs with eval_strategy epoch",
        minimum=0,
        maximum=MAX_STEPS,
    )
    eval_on_start: bool = flag(True, "Evaluate before the first step")
    eval_chunk_size: int | None = flag(
        None,
        f"Held-out rows that are sampled and scored at a time; by default {EVAL_CHUNK_ROWS_PER_RANK} for each rank",
        minimum=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        settle_interval(self, "eval_steps")
        if self.eval_steps and self.eval_strategy == "epoch":
            warnings.warn("--eval_steps has no effect with --eval_strategy epoch.", stacklevel=4)

    def chunk_rows(self, world_size: int) -> int:
        """The held-out rows in one chunk, on `world_size` ranks."""
        return self.eval_chunk_size or EVAL_CHUNK_ROWS_PER_RANK * world_size
