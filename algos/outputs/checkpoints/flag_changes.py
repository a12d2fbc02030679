"""Which flags differ from those in a stored config.yaml, and what each difference means for a resume.

A flag of the algorithm changes the result, unless it is listed here. A shared flag that is not listed changes nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from algos.config.settings import Settings
from algos.outputs.checkpoints.manifest import DamagedCheckpoint
from algos.outputs.config_yaml import RunConfig, algorithm_of
from sharding import Lora, LoraOptions

_ADAPTER_FLAGS = [flag.name for flag in LoraOptions.flags()]
_QUANTIZATION_FLAGS = ("load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
# A resume is refused if one of these has changed. Each key says what would then be wrong with the stored state.
_MUST_NOT_CHANGE = {
    "the position in the data would point at other rows": ("seed", "data_seed", "shuffle_dataset", "eval_fraction"),
    "the stored weights would make another model": (*_ADAPTER_FLAGS, *_QUANTIZATION_FLAGS, "value_model"),
    "the optimizer's state would be of another kind": ("optim",),
    "the reference would not be the one that the run has had": ("sync_ref_model",),
}
_OPTIMIZERS_WITH_THE_SAME_STATE = ({"adamw", "paged_adamw_32bit"}, {"adamw_8bit", "paged_adamw_8bit"})
BATCH_SIZE_FLAGS = (
    *("prompts_per_step", "completions_per_step", "generation_batch_size"),
    *("dataloader_drop_last", "drop_last_multiple"),
)
# After a change in one of these, a half-used batch no longer fits the steps, or its log-probs no longer the policy's.
_RESTARTS_THE_BATCH = (*BATCH_SIZE_FLAGS, "num_generations", "num_iterations", "temperature", "seed")
# These cut or mask a row's tokens. They move no row, unless they drop some.
_CUTS_THE_ROWS = ("max_length", "truncation_mode", "assistant_only_loss", "completion_only_loss")
# With these, the same sources give other rows, or another order.
_PICKS_THE_ROWS = ("datasets", "mixture_seed", "test_split_size", "seed")
# The run can go on after a change in one of these, but not as it would have.
_CHANGES_THE_RESULT = """
    max_steps num_train_epochs learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps adam_beta1 adam_beta2
    adam_epsilon weight_decay max_grad_norm router_aux_loss_coef model_name_or_path model_revision model_init_kwargs
    reward_funcs reward_weights reward_kwargs reward_input_format reward_model_label ref_model_sync_steps
    ref_model_mixup_alpha max_staleness vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max eos_token ref_model trust_remote_code
    reward_per_group
"""
# These decide how a multi-turn episode goes, in training and in an evaluation.
EPISODE_FLAGS = (
    *("environment", "environment_factory", "tools", "tool_format"),
    *("max_tool_calling_iterations", "max_turns", "max_turn_length", "max_observation_length"),
)
# Batches that were sampled and scored ahead depend on these, besides the algorithm's flags and the episodes'.
_FIXED_WHILE_IN_FLIGHT = """
    max_staleness eos_token reward_funcs reward_kwargs reward_input_format reward_per_group
"""
# The algorithm's flags that change no sample and no update.
_MAY_CHANGE = """
    precompute_ref_log_probs pass_at pass_reward pass_threshold eval_temperature log_token_accuracy
"""
# An evaluation's saved samples and scores depend on these, besides the algorithm's flags, the rows and the weights.
_FIXED_IN_AN_EVALUATION = """
    seed eval_fraction test_split_size num_generations_eval eval_temperature bf16 model_revision model_init_kwargs
    reward_funcs reward_weights reward_kwargs reward_input_format reward_model_label eos_token trust_remote_code
    reward_per_group
"""


def read_flags(path: Path) -> dict[str, Any]:
    """The contents of the config.yaml at `path`."""
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise DamagedCheckpoint(path.parent, f"its {path.name} cannot be read") from error


class FlagChanges:
    """How `config` differs from the config.yaml at `path`. A flag that is newer than that file had its default then.

    Attributes:
        before: The flags of that file.
    """

    def __init__(self, path: Path, config: RunConfig) -> None:
        shared = {flag.name: flag.default for group in Settings.groups().values() for flag in group.flags()}
        defaults = shared | {"dataloader_drop_last": False} | config.algorithm_defaults
        self.before = defaults | read_flags(path)
        self._now = config.values
        # The data's fingerprint covers a flag that names a column.
        self._algorithm_flags = [
            name
            for name in config.algorithm_flags
            if not name.endswith(("_column", "_eval")) and name not in _MAY_CHANGE.split()
        ]

    @property
    def refusals(self) -> list[str]:
        """A phrase for each reason for which the stored state would lose its meaning."""
        if self._other_algorithm:
            return self._other_algorithm
        refusals = []
        for reason, names in _MUST_NOT_CHANGE.items():
            changes = self.describe(name for name in self._changed(names) if not self._is_harmless(name))
            if changes:
                refusals.append(f"{' and '.join(changes)}, so {reason}")
        return refusals

    @property
    def warnings(self) -> list[str]:
        """A phrase for each change after which the run goes on differently."""
        names = [*self._algorithm_flags, *_RESTARTS_THE_BATCH, *_CHANGES_THE_RESULT.split()]
        return self.describe([*names, *EPISODE_FLAGS])

    @property
    def restart_the_batch(self) -> bool:
        """Whether the next step has to begin a batch, wherever the last one ended."""
        return bool(self.describe(_RESTARTS_THE_BATCH))

    @property
    def only_cut_the_rows(self) -> bool:
        """Whether the changes explain other tokens in the rows, and leave each row in its place."""
        return bool(self.describe(_CUTS_THE_ROWS)) and not self.describe(_PICKS_THE_ROWS)

    @property
    def of_batches_in_flight(self) -> list[str]:
        """A phrase for each change after which the batches that were sampled ahead are of no use."""
        names = [*self._algorithm_flags, *_RESTARTS_THE_BATCH, *_FIXED_WHILE_IN_FLIGHT.split()]
        return self.describe([*names, *EPISODE_FLAGS])

    @property
    def of_an_evaluation(self) -> list[str]:
        """A phrase for each change after which an evaluation would sample or score anew."""
        names = [*self._algorithm_flags, *_FIXED_IN_AN_EVALUATION.split(), *_QUANTIZATION_FLAGS, "prompts_per_step"]
        return self._other_algorithm or self.describe([*names, *EPISODE_FLAGS])

    @property
    def make_another_run(self) -> bool:
        """Whether the algorithm, its flags, the batch sizes, the model or the data set differ."""
        names = [*self._algorithm_flags, "seed", "prompts_per_step", "completions_per_step", "generation_batch_size"]
        names += ["model_name_or_path", "dataset_name", "datasets", "environment", "environment_factory", "tools"]
        return bool(self.refusals or self.describe(names))

    def describe(self, names: Iterable[str]) -> list[str]:
        """A phrase for each of the flags `names` that has changed."""
        return [f"--{name} was {self.before[name]} and is now {self._now[name]}" for name in self._changed(names)]

    def _changed(self, names: Iterable[str]) -> list[str]:
        known = [name for name in dict.fromkeys(names) if name in self.before and name in self._now]
        return [name for name in known if self.before[name] != self._now[name]]

    @property
    def _other_algorithm(self) -> list[str]:
        before = algorithm_of(self.before)
        now = algorithm_of(self._now)
        return [] if before == now else [f"the algorithm was {before} and is now {now}"]

    def _is_harmless(self, name: str) -> bool:
        now = self._now
        if name == "optim":
            return {self.before[name], now[name]} in _OPTIMIZERS_WITH_THE_SAME_STATE
        if name == "seed":
            orders_rows = now["shuffle_dataset"] and now["data_seed"] is None
            return not (orders_rows or now["eval_fraction"])
        if name == "data_seed":
            return not now["shuffle_dataset"]
        if name == "use_peft":  # the model may be an adapter either way, and otherwise the weights' shapes differ
            return True
        if name in _ADAPTER_FLAGS:
            return _adapter_of(self.before) == _adapter_of(now)
        return not (self.before[name] or now[name])  # a switch that stays off


def _adapter_of(flags: Mapping[str, Any]) -> Lora | None:
    """Flags and `peft_config` can describe one adapter in several ways."""
    with warnings.catch_warnings(action="ignore"):  # the run has given them
        return LoraOptions(**{name: flags[name] for name in _ADAPTER_FLAGS}).adapter(flags["load_in_4bit"])
