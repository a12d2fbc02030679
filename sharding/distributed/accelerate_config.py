"""Translating the config of `accelerate launch`, which it passes on as environment variables, into our flags."""

from __future__ import annotations

import os
import warnings
from typing import Any

from sharding.distributed.deepspeed_json import (
    flags_from_deepspeed_json,
    read_deepspeed_json,
    sequence_parallel_size_in,
    sharder_for_stage,
)
from sharding.distributed.parallelism_config import SIZE_KEYS, parallelism_flags
from sharding.errors import UserError

_IN_CONFIG = "in the accelerate config"


def launched_ranks() -> int:
    """The number of processes that the launcher started (the world size), or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def launcher_settings(
    deepspeed: str | None,
    sequence_parallel_size: int | None = None,
    world_size: int | None = None,
    has_step_size: bool = False,
) -> dict[str, Any]:
    """The flag values, by name, that the accelerate config and the DeepSpeed JSON ask for.

    A setting that is not supported raises `UserError`.

    Args:
        deepspeed: The path given as `--deepspeed`, if any. It takes the place of the accelerate config's JSON.
        sequence_parallel_size: That flag, if it is given. The JSON's `train_batch_size` is divided according to it,
            and the configs' own sizes need not make up the ranks.
        world_size: The number of ranks that the configs are read for. By default, those that were launched.
        has_step_size: Whether a flag sets the size of a step, so that the JSON's `train_batch_size` is not read.
    """
    world_size = world_size or launched_ranks()
    ranks_to_make_up = None if sequence_parallel_size else world_size
    settings: dict[str, Any] = {}
    precision = _env("ACCELERATE_MIXED_PRECISION")  # `accelerate launch` always sets it
    if precision:
        if precision not in ("no", "bf16"):
            raise UserError(f"Mixed precision {precision} is not supported. Set mixed_precision: bf16 {_IN_CONFIG}.")
        if precision == "bf16":  # "no" does not mean float32, as accelerate also says it when it is not told
            settings["bf16"] = True
        if world_size > 1 and not deepspeed:
            settings["sharding"] = "ddp"
    if _env_is_true("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError(f"Megatron-LM is not supported. Set distributed_type: FSDP or DEEPSPEED {_IN_CONFIG}.")
    settings |= _parallelism_settings(ranks_to_make_up)
    if _env_is_true("ACCELERATE_USE_CPU"):
        settings["use_cpu"] = True
    if _env_is_true("ACCELERATE_USE_FSDP"):
        settings |= _fsdp_settings()
    if _env_is_true("ACCELERATE_USE_DEEPSPEED"):
        settings |= _deepspeed_settings()

    json_path = deepspeed or settings.get("deepspeed")
    if json_path:
        config = read_deepspeed_json(json_path)
        settings |= _json_sequence_parallelism(config, settings.get("sequence_parallel_size"), ranks_to_make_up)
        sequence_size = sequence_parallel_size or settings.get("sequence_parallel_size", 1)
        data_parallel_size = None if has_step_size else max(1, world_size // sequence_size)
        settings |= flags_from_deepspeed_json(config, data_parallel_size, settings.get("sharding", "zero2"))
    return settings


def deepspeed_offloads() -> dict[str, dict[str, str]]:
    """The launcher's offload settings, in the form of a DeepSpeed JSON's `zero_optimization` section."""
    offloads = {}
    for name in ("offload_optimizer", "offload_param"):
        device = _env(f"ACCELERATE_DEEPSPEED_{name.upper()}_DEVICE")
        if device:
            offloads[name] = {"device": device}
    return offloads


def _env(name: str) -> str | None:
    """An environment variable's value, or None if it is unset, "none" or "auto"."""
    value = os.environ.get(name, "")
    return None if value.lower() in ("", "none", "auto") else value


def _env_is_true(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


def _parallelism_settings(world_size: int | None) -> dict[str, int]:
    exported = {name: _env(f"PARALLELISM_CONFIG_{name.upper()}") for name in SIZE_KEYS}
    sizes = {name: size for name, size in exported.items() if size not in (None, "1")}  # it exports 1 for an unset one
    settings = parallelism_flags(sizes, world_size, is_fsdp=_env_is_true("ACCELERATE_USE_FSDP"))
    if "cp_size" in sizes and os.environ.get("RANK", "0") == "0":
        warnings.warn(
            f"The accelerate config's cp_size is read as --sequence_parallel_size {sizes['cp_size']}, which is "
            "Ulysses in place of ring attention. The result is the same.",
            stacklevel=1,
        )
    return settings


def _json_sequence_parallelism(
    config: dict[str, Any], accelerates_size: int | None, world_size: int | None
) -> dict[str, int]:
    size = sequence_parallel_size_in(config, world_size)
    if size == 1:
        return {}
    if accelerates_size not in (None, size):
        raise UserError(
            f"DeepSpeed's sequence_parallel_size {size} contradicts the size {accelerates_size} {_IN_CONFIG}'s "
            "parallelism_config. Drop one of them."
        )
    return {"sequence_parallel_size": size}


def _fsdp_settings() -> dict[str, Any]:
    if _env("FSDP_VERSION") != "2":
        raise UserError(
            f"FSDP1 is not supported. Set fsdp_version: 2 {_IN_CONFIG}; `accelerate to-fsdp2` converts the file."
        )
    if _env("FSDP_IGNORED_MODULES") or _env_is_true("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"):
        raise UserError(
            f"fsdp_ignored_modules and fsdp_activation_checkpointing_offload are not supported. Drop them {_IN_CONFIG}."
        )
    settings: dict[str, Any] = {"sharding": "fsdp2"}
    if _env("FSDP_RESHARD_AFTER_FORWARD") == "false":
        settings["reshard_after_forward"] = False
    if _env_is_true("FSDP_OFFLOAD_PARAMS"):
        settings["cpu_offload"] = True
    if _env_is_true("FSDP_ACTIVATION_CHECKPOINTING"):
        settings["gradient_checkpointing"] = True
    return settings


def _deepspeed_settings() -> dict[str, Any]:
    settings = {
        "sharding": sharder_for_stage(_env("ACCELERATE_DEEPSPEED_ZERO_STAGE") or 2),
        "deepspeed": _env("ACCELERATE_DEEPSPEED_CONFIG_FILE"),
        "gradient_accumulation_steps": _env("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"),
        "max_grad_norm": _env("ACCELERATE_GRADIENT_CLIPPING"),
    }
    return {name: value for name, value in settings.items() if value is not None}
