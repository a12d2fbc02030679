"""Translating the config of `accelerate launch`, which it passes on as environment variables, into our flags."""

from __future__ import annotations

import os
from typing import Any

from sharding.distributed.deepspeed_json import flags_from_deepspeed_json, read_deepspeed_json, sharder_for_stage
from sharding.errors import UserError

_IN_CONFIG = "in the accelerate config"


def launched_ranks() -> int:
    """The number of processes that the launcher started (the world size), or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def launcher_settings(deepspeed: str | None) -> dict[str, Any]:
    """The flag values, by name, that the accelerate config and the DeepSpeed JSON ask for.

    A setting that is not supported raises `UserError`.

    Args:
        deepspeed: The path given as `--deepspeed`, if any. It takes the place of the accelerate config's JSON.
    """
    settings: dict[str, Any] = {}
    precision = _env("ACCELERATE_MIXED_PRECISION")  # `accelerate launch` always sets it
    if precision:
        if precision not in ("no", "bf16"):
            raise UserError(f"Mixed precision {precision} is not supported. Set mixed_precision: bf16 {_IN_CONFIG}.")
        if precision == "bf16":  # "no" does not mean float32, as accelerate also says it when it is not told
            settings["bf16"] = True
        if launched_ranks() > 1 and not deepspeed:
            settings["sharding"] = "ddp"
    _refuse_model_parallelism()
    if _env_is_true("ACCELERATE_USE_CPU"):
        settings["use_cpu"] = True
    if _env_is_true("ACCELERATE_USE_FSDP"):
        settings |= _fsdp_settings()
    if _env_is_true("ACCELERATE_USE_DEEPSPEED"):
        settings |= _deepspeed_settings()

    json_path = deepspeed or settings.get("deepspeed")
    if json_path:
        default_sharder = settings.get("sharding", "zero2")
        settings |= flags_from_deepspeed_json(read_deepspeed_json(json_path), launched_ranks(), default_sharder)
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


def _parallel_size(kind: str) -> int:
    """The size of one dimension of accelerate's `parallelism_config`, such as "tp"."""
    return int(_env(f"PARALLELISM_CONFIG_{kind.upper()}_SIZE") or 1)


def _refuse_model_parallelism() -> None:
    if _env_is_true("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError(f"Megatron-LM is not supported. Set distributed_type: FSDP or DEEPSPEED {_IN_CONFIG}.")
    for kind in ("tp", "cp", "sp"):  # tensor, context and sequence parallelism
        if _parallel_size(kind) > 1:
            raise UserError(f"Only data parallelism is supported. Set parallelism_config_{kind}_size: 1 {_IN_CONFIG}.")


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
    if _parallel_size("dp_replicate") > 1:
        settings["shard_group_size"] = _parallel_size("dp_shard")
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
