"""Turning TRL's batch sizes, which count completions in one rank, into sizes that hold on any number of ranks."""

from __future__ import annotations

import logging
import math
from dataclasses import fields, replace

from algos.base.algorithm import Algorithm
from algos.trainer.options import MAX_STEP_SAMPLES, TrainingOptions
from sharding import UserError

log = logging.getLogger("policy_zoo")

_TRL_DEFAULT_BATCH_SIZE = 8


def settle_batch_sizes(
    options: TrainingOptions, algorithm: Algorithm, world_size: int, sequence_parallel_size: int = 1
) -> TrainingOptions:
    """`options` with the sizes of a step and of a generation in this library's flags, as config.yaml stores them.

    As in transformers, the `sequence_parallel_size` ranks that share a sequence count as one device.
    """
    devices = max(1, world_size // sequence_parallel_size)
    group_size = algorithm.num_generations
    samples = algorithm.max_completion_length > 0
    in_trls_flags = bool(options.per_device_train_batch_size or options.gradient_accumulation_steps)
    if in_trls_flags:
        microbatch = (options.per_device_train_batch_size or _TRL_DEFAULT_BATCH_SIZE) * devices
        step_size = microbatch * (options.gradient_accumulation_steps or 1)
    else:
        microbatch = step_size = options.step_completions(group_size)

    generation_size = _generation_size(options, algorithm, microbatch)
    if generation_size:
        _check_regrouping(algorithm, step_size, generation_size)
    else:
        step_size = math.ceil(step_size / group_size) * group_size

    drop_last = options.dataloader_drop_last
    if drop_last is None:
        drop_last = samples and (in_trls_flags or generation_size is not None)
    multiple = options.drop_last_multiple
    if drop_last and not samples and microbatch < step_size:
        multiple = multiple or math.ceil(microbatch / group_size)

    prompts, rest = divmod(step_size, group_size)
    if in_trls_flags:
        log.info(
            "A batch size of %d with %d accumulation steps on %d %s is %s.",
            *(microbatch // devices, options.gradient_accumulation_steps or 1, devices),
            "rank(s)" if sequence_parallel_size == 1 else "sequence-parallel group(s)",
            f"--completions_per_step {step_size}" if rest else f"--prompts_per_step {prompts}",
        )
    return replace(
        options,
        prompts_per_step=None if rest else prompts,
        completions_per_step=step_size if rest else None,
        per_device_train_batch_size=None,
        gradient_accumulation_steps=None,
        generation_batch_size=None if generation_size == step_size else generation_size,
        steps_per_generation=None,
        dataloader_drop_last=drop_last,
        drop_last_multiple=multiple,
    )


def _generation_size(options: TrainingOptions, algorithm: Algorithm, microbatch: int) -> int | None:
    """The completions in a generation, if a flag sets them. TRL's `microbatch` is over all ranks."""
    size = options.generation_batch_size
    source = f"--generation_batch_size {size}"
    if options.steps_per_generation:
        implied = microbatch * options.steps_per_generation
        by_steps = f"--steps_per_generation {options.steps_per_generation}, of {microbatch} completions each,"
        if size and size != implied:
            raise UserError(f"{by_steps} contradicts {source}. Give only one of them.")
        size = implied
        source = by_steps
    if size is None and options.completions_per_step:
        size = options.completions_per_step
        source = f"--completions_per_step {size}, with no --generation_batch_size,"
    if size is None:
        return None
    if not algorithm.max_completion_length:
        raise UserError(f"{source} is for an algorithm that samples, and {type(algorithm).__name__} does not. Drop it.")
    if size % algorithm.num_generations:
        raise UserError(
            f"{source} is a generation of {size} completions, which is no multiple of --num_generations "
            f"{algorithm.num_generations}. Change one of them."
        )
    if size > MAX_STEP_SAMPLES:
        raise UserError(f"{source} is {size:,} completions, over the limit of {MAX_STEP_SAMPLES:,}. Lower it.")
    return size


def _check_regrouping(algorithm: Algorithm, step_size: int, generation_size: int) -> None:
    name = type(algorithm).__name__
    if step_size > MAX_STEP_SAMPLES:
        raise UserError(f"A step has {step_size:,} completions, over the limit of {MAX_STEP_SAMPLES:,}. Lower that.")
    if algorithm.whole_groups and step_size % algorithm.num_generations:
        raise UserError(
            f"{name} keeps each group of {algorithm.num_generations} completions together, so a step cannot have "
            f"{step_size}. Give --prompts_per_step."
        )
    reuses_samples = any(item.name == "num_iterations" for item in fields(algorithm))
    if step_size % generation_size and not reuses_samples:
        log.warning(
            "A generation feeds several steps, so the later ones are off-policy. %s has no --num_iterations, and its "
            "loss may not correct for that.",
            name,
        )
