"""The shared flags that a run which only evaluates has no use for."""

from __future__ import annotations

from typing import Any

from algos.config.settings import Settings

_TRAINING_GROUPS = ("training", "lora", "reference", "importance_sampling", "evaluation", "checkpoints")
# Those groups' flags that an evaluation does read. The first bounds the rows that a reward gets at a time.
_ALSO_FOR_EVALUATION = ("prompts_per_step", "eval_chunk_size", "resume_from_checkpoint")
_OTHER_TRAINING_FLAGS = (
    *("optim", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "gradient_checkpointing"),
    *("sequence_parallel_size", "activation_offloading"),
    *("torch_compile", "reshard_after_forward", "max_staleness", "shuffle_dataset", "save_dtype"),
    *("logging_steps", "log_completions", "log_completions_steps", "push_to_hub", "hub_model_id", "hub_private_repo"),
    "hub_revision",
)


def training_flags() -> dict[str, dict[str, Any]]:
    """For each group of `Settings`, the defaults of its flags that only training reads."""
    return {
        name: {
            flag.name: flag.default
            for flag in group.flags()
            if flag.name in _OTHER_TRAINING_FLAGS
            or (name in _TRAINING_GROUPS and flag.name not in _ALSO_FOR_EVALUATION)
        }
        for name, group in Settings.groups().items()
    }


def training_flag_names() -> set[str]:
    """The names of all `training_flags`."""
    return {name for flags in training_flags().values() for name in flags}
