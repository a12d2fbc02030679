"""Turning TRL's settings that depend on the ranks into our flags. `--num_gpus` stands in for those of a launch."""

from __future__ import annotations

import os
from typing import Any

from algos.config.translation import Translation, as_mapping, as_number, is_unset, shown, switch_of
from sharding import UserError, launched_ranks, launcher_settings, parallelism_flags

_PLANNED_NODE_GPUS = 8
_FSDP_OPTIONS = (
    "full_shard",
    "shard_grad_op",
    "no_shard",
    "hybrid_shard",
    "hybrid_shard_zero2",
    "offload",
    "auto_wrap",
)


def translate_fsdp(translation: Translation) -> None:
    """`fsdp`, with `fsdp_config`."""
    given = translation.take("fsdp")
    config = as_mapping("fsdp_config", translation.take("fsdp_config"))
    if given is None or switch_of(given) is False:
        if config:
            translation.ignore("fsdp_config", "as in transformers, it needs fsdp")
        return
    words = given if isinstance(given, list) else str(given).split()
    options = [] if switch_of(given) else [getattr(word, "value", word) for word in words]
    for option in options:
        if option not in _FSDP_OPTIONS:
            raise UserError(f"--fsdp takes true or any of {', '.join(_FSDP_OPTIONS)}, not {shown(option)!r}.")

    config = {str(key).removeprefix("fsdp_"): value for key, value in config.items()}
    if switch_of(config.get("xla")) or config.get("ignored_modules"):
        raise UserError("`xla` and `ignored_modules` are not supported. Drop them from --fsdp_config.")
    options.append(str(config.get("reshard_after_forward", config.get("sharding_strategy"))).lower())
    flags: dict[str, Any] = {"sharding": "ddp" if "no_shard" in options else "fsdp2"}
    if {"shard_grad_op", "hybrid_shard_zero2", "false"} & set(options):
        flags["reshard_after_forward"] = False
    remark = "each decoder layer is a unit"
    if {"hybrid_shard", "hybrid_shard_zero2"} & set(options):  # within each node
        ranks = _world_size(translation)
        if ranks == launched_ranks():
            flags["shard_group_size"] = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        else:
            flags["shard_group_size"] = min(ranks, _PLANNED_NODE_GPUS)
            remark += f", and a node is taken to have up to {_PLANNED_NODE_GPUS} GPUs"
    if "offload" in options or switch_of(config.get("cpu_offload", config.get("offload_params"))):
        flags["cpu_offload"] = True
    if switch_of(config.get("activation_checkpointing")):
        flags["gradient_checkpointing"] = True
    translation.translate(f"fsdp {shown(given)}", flags, remark)


def translate_parallelism_config(translation: Translation) -> None:
    """The sizes of accelerate's `ParallelismConfig`."""
    config = as_mapping("parallelism_config", translation.take("parallelism_config"))
    if not config:
        return
    world_size = None if _given_size(translation, "sequence_parallel_size") else _world_size(translation)
    flags = parallelism_flags(config, world_size, _shards_with_fsdp(translation))
    if not flags:
        translation.ignore("parallelism_config", "all ranks are data-parallel, and --sharding says what they shard")
        return
    cp_size = config.get("cp_size", config.get("parallelism_config_cp_size"))
    remark = "" if str(cp_size) in ("None", "1") else "Ulysses in place of ring attention, with the same result"
    translation.translate("parallelism_config", flags, remark)


def _shards_with_fsdp(translation: Translation) -> bool:
    """Whether the flags, or else the launcher, leave the run with FSDP2."""
    sharding = translation.values.get("sharding")
    if sharding not in (None, "auto"):
        return sharding == "fsdp2"
    if not is_unset(translation.values.get("deepspeed")):
        return False
    return _launchers_layout(translation).get("sharding", "fsdp2") == "fsdp2"


def translate_accelerator_config(translation: Translation) -> None:
    """`split_batches`. The other keys say how a DataLoader hands batches to the ranks."""
    config = as_mapping("accelerator_config", translation.take("accelerator_config"))
    batch_size = translation.values.get("per_device_train_batch_size")
    if not switch_of(config.get("split_batches")) or is_unset(batch_size):
        return
    share = as_number("per_device_train_batch_size", batch_size, 1, 2**20) / _data_parallel_ranks(translation)
    if not share.is_integer():
        raise UserError("With split_batches, --per_device_train_batch_size has to be a multiple of the ranks.")
    translation.values["per_device_train_batch_size"] = int(share)
    translation.note("accelerator_config's split_batches", {"per_device_train_batch_size": int(share)})


def _data_parallel_ranks(translation: Translation) -> int:
    """The number that a batch size for each device is multiplied by. The ranks of one sequence count once."""
    size = _given_size(translation, "sequence_parallel_size")
    size = size or _launchers_layout(translation).get("sequence_parallel_size", 1)
    return max(1, _world_size(translation) // size)


def _launchers_layout(translation: Translation) -> dict[str, Any]:
    """What the accelerate config and the DeepSpeed JSON ask for. Their batch sizes are checked later."""
    json_path = translation.values.get("deepspeed")
    return launcher_settings(
        None if is_unset(json_path) else str(json_path),
        _given_size(translation, "sequence_parallel_size"),
        _world_size(translation),
        has_step_size=True,
    )


def _world_size(translation: Translation) -> int:
    return _given_size(translation, "num_gpus") or launched_ranks()


def _given_size(translation: Translation, name: str) -> int | None:
    """The number of ranks that the flag `name` gives. A faulty one counts as not given, as its own check reports it."""
    try:
        return int(as_number(name, translation.values.get(name), 1, 10**6))
    except UserError:
        return None
