"""A run's settings: one group of flags for each component, and the checks that span two of them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from algos.config.options import MemoryOptions, RunOptions
from algos.data.options import DataOptions
from algos.outputs.options import CheckpointOptions, OutputOptions
from algos.report.options import ReportOptions
from algos.trainer.options import EvaluationOptions, ImportanceSamplingOptions, ReferenceOptions, TrainingOptions
from rewards import RewardOptions
from rollout import EnvironmentOptions, RolloutOptions
from sharding import FlagGroup, LoraOptions, SharderOptions, UserError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every flag but the algorithm's own. It declares none: a flag belongs to its component's `options.py`."""

    run: RunOptions
    data: DataOptions
    rewards: RewardOptions
    episodes: EnvironmentOptions
    training: TrainingOptions
    lora: LoraOptions
    reference: ReferenceOptions
    sharder: SharderOptions
    memory: MemoryOptions
    rollout: RolloutOptions
    importance_sampling: ImportanceSamplingOptions
    evaluation: EvaluationOptions
    checkpoints: CheckpointOptions
    output: OutputOptions
    report: ReportOptions

    def __post_init__(self) -> None:
        if self.checkpoints.resume_from_checkpoint is True and not self.output.output_dir:
            raise UserError("--resume_from_checkpoint without a path looks in --output_dir. Give one of the two.")
        if self.data.eval_fraction and self.evaluation.eval_strategy == "no":
            raise UserError("--eval_fraction holds out rows that --eval_strategy no would never use. Drop one.")
        if self.rollout.max_staleness and not self.importance_sampling.vllm_importance_sampling_correction:
            raise UserError("--max_staleness needs --vllm_importance_sampling_correction. Switch that on.")

    @classmethod
    def groups(cls) -> dict[str, type[FlagGroup]]:
        """The class of each field."""
        return dict(cls.__annotations__)

    @classmethod
    def from_flags(cls, values: Mapping[str, Any], groups: Mapping[str, type[FlagGroup]] | None = None) -> Self:
        """Check the flags' `values`, and sort them into their groups. `groups` has any plug-ins' classes in it."""
        made: dict[str, Any] = {name: group.from_flags(values) for name, group in (groups or cls.groups()).items()}
        sharder = made["sharder"]
        made["sharder"] = replace(sharder, lora=made["lora"].adapter(sharder.load_in_4bit))
        made["rollout"] = replace(made["rollout"], fast_kernels=sharder.fast_kernels)
        source = made["run"].model_name_or_path
        if isinstance(source, str) and made["reference"].ref_model == source:  # it then has the policy's revision
            made["reference"] = replace(made["reference"], ref_model=source)
        return cls(**made)

    def flag_values(self) -> dict[str, Any]:
        """The value of every flag, by its name."""
        groups = [getattr(self, item.name) for item in fields(self)]
        values = {flag.name: getattr(group, flag.name) for group in groups for flag in group.flags()}
        # A model's name is a subclass of str, which YAML cannot write.
        return {name: str(value) if isinstance(value, str) else value for name, value in values.items()}
