"""Fitting a run to the checkpoint that it resumes from, whose flags may differ."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from algos.base.algorithm import Algorithm
from algos.config.settings import Settings
from algos.data.splits import DatasetSplits
from algos.outputs.checkpoints.flag_changes import BATCH_SIZE_FLAGS, FlagChanges, read_flags
from algos.outputs.checkpoints.manifest import CONFIG, Checkpoint
from algos.outputs.checkpoints.resume import require_same_run, stored_origin
from algos.outputs.checkpoints.trainer_state import TrainerState
from algos.outputs.run_directory import RunDirectory
from algos.trainer.options import ImportanceSamplingOptions, TrainingOptions
from algos.trainer.step_schedule import Origin, Schedule
from rollout import Group, completions_of
from sharding import Ranks, UserError

log = logging.getLogger("policy_zoo")


def with_stored_defaults(options: TrainingOptions, checkpoint: Checkpoint | None, ranks: Ranks) -> TrainingOptions:
    """A run keeps or skips an epoch's last rows as it did before `checkpoint`, unless `options` say otherwise."""
    if checkpoint is None or options.dataloader_drop_last is not None:
        return options
    stored = ranks.on_first(lambda: read_flags(checkpoint.folder / CONFIG))
    return replace(options, dataloader_drop_last=stored.get("dataloader_drop_last", False))


def with_stored_mode(settings: Settings, checkpoint: Checkpoint | None, ranks: Ranks) -> ImportanceSamplingOptions:
    """A run keeps the importance-sampling mode of `checkpoint`, unless `settings` give one."""
    stored = ranks.on_first(lambda: read_flags(checkpoint.folder / CONFIG)) if checkpoint else {}
    mode = stored.get("vllm_importance_sampling_mode")
    return settings.importance_sampling.with_default_mode(settings.rollout.max_staleness, mode)


def prompts_fingerprint(data: DatasetSplits) -> str:
    """A hash of the prompts that `data` trains on, in order."""
    digest = hashlib.sha256(str(len(data.train)).encode())
    for stats in data.stats:
        if stats.name == "training":
            digest.update(stats.prompt_hashes)
    return digest.hexdigest()


def schedule_for(
    algorithm: Algorithm,
    settings: Settings,
    directory: RunDirectory,
    ranks: Ranks,
    data: DatasetSplits,
    data_fingerprint: str,
) -> Schedule:
    """The run's schedule. It refuses a checkpoint to resume from that does not fit the run."""
    sizes = (len(data.train), algorithm.num_iterations, algorithm.num_generations)
    checkpoint = directory.resume_from
    if checkpoint is None:
        return Schedule(settings.training, *sizes)

    require_same_run(checkpoint, directory.config, data_fingerprint, prompts_fingerprint(data))
    changes = FlagChanges(checkpoint.folder / CONFIG, directory.config)
    before = changes.before
    if settings.reference.sync_ref_model and algorithm.needs_reference and _had_no_reference(checkpoint, before):
        raise UserError(
            f"{checkpoint.folder} was trained without a reference, so it holds no reference for --sync_ref_model. "
            "Export it with python -m algos.export, and start a new run from that."
        )
    origin = Origin(*ranks.on_first(lambda: stored_origin(checkpoint)))
    if changes.restart_the_batch:
        earlier_sizes: dict[str, Any] = {name: before[name] for name in BATCH_SIZE_FLAGS}
        earlier = Schedule(
            TrainingOptions(max_steps=checkpoint.step or 1, **earlier_sizes),
            len(data.train),
            before.get("num_iterations", algorithm.num_iterations),
            before.get("num_generations", algorithm.num_generations),
            origin,
        )
        origin = earlier.origin_after(checkpoint.step)
    schedule = Schedule(settings.training, *sizes, origin)
    if checkpoint.step > schedule.steps:
        raise UserError(f"{checkpoint.folder} is beyond this run's {schedule.steps} steps. Raise --max_steps.")
    return schedule


def _had_no_reference(checkpoint: Checkpoint, flags: Mapping[str, Any]) -> bool:
    if checkpoint.prompts_fingerprint is None:  # its manifest is too old to say
        return flags.get("beta") == 0
    return checkpoint.fingerprint_without_reference is None


def without_outdated_samples(
    state: TrainerState, checkpoint: Checkpoint, directory: RunDirectory, schedule: Schedule
) -> TrainerState:
    """The `state` of `checkpoint`, with only the samples that the run can still use under its present flags."""
    changes = FlagChanges(checkpoint.folder / CONFIG, directory.config)
    if state.in_flight and changes.of_batches_in_flight:
        log.warning("The checkpoint's batches in flight do not fit the new flags, so their rows are sampled again.")
        state = replace(state, in_flight=[], rows_reserved=0)
    if not changes.restart_the_batch:
        if changes.warnings:
            _trust_the_sampler(state.groups)
        return state
    if state.groups:
        log.warning("The checkpoint's half-used batch does not fit the new flags. The run goes on with the next rows.")
    return replace(state, groups=[], origin=list(schedule.origin))


def _trust_the_sampler(groups: list[Group]) -> None:
    """Samples that added no gradient were never scored. They may add one now, but the weights that sampled are gone."""
    for completion in completions_of(groups):
        if completion.sampling_logps and completion.gap is None:
            completion.gap = torch.zeros(len(completion.ids))
            if completion.old_logps is None and not completion.untempered:
                completion.old_logps = torch.tensor(completion.sampling_logps)
