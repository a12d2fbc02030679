"""What `accelerate launch` asks for, which it passes on as environment variables."""

from __future__ import annotations

import os
from typing import Any

from sharding.errors import UserError
from sharding.launch.deepspeed_json import implied_by_json, read_json, sharder_for_stage

_IN_CONFIG = "in the accelerate config"


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _value(name: str) -> str | None:
    value = os.environ.get(name, "")
    return None if value.lower() in ("", "none", "auto") else value


def _on(name: str) -> bool:
    return (_value(name) or "").lower() in ("true", "1")


def implied_settings(deepspeed: str | None) -> dict[str, Any]:
    """The flags' values that the launcher's config and the DeepSpeed JSON stand for."""
    settings: dict[str, Any] = {}
    if precision := _value("ACCELERATE_MIXED_PRECISION"):
        if precision not in ("no", "bf16"):
            raise UserError(f"Mixed precision {precision} is not supported. Set mixed_precision: bf16 {_IN_CONFIG}.")
        settings |= {"bf16": True} if precision == "bf16" else {}  # "no" is also what it says when it is not told
        settings |= {"sharding": "ddp"} if launched_ranks() > 1 and not deepspeed else {}
    if _on("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError(f"Megatron-LM is not supported. Set distributed_type: FSDP or DEEPSPEED {_IN_CONFIG}.")
    for kind in ("tp", "cp", "sp"):
        if int(_value(f"PARALLELISM_CONFIG_{kind.upper()}_SIZE") or 1) > 1:
            raise UserError(f"Only data parallelism is supported. Set parallelism_config_{kind}_size: 1 {_IN_CONFIG}.")
    if _on("ACCELERATE_USE_CPU"):
        settings["use_cpu"] = True
    if _on("ACCELERATE_USE_FSDP"):
        settings |= _fsdp()
    if _on("ACCELERATE_USE_DEEPSPEED"):
        settings |= _deepspeed()
    if path := deepspeed or settings.get("deepspeed"):
        settings |= implied_by_json(read_json(path), launched_ranks(), settings.get("sharding", "zero2"))
    return settings


def _fsdp() -> dict[str, Any]:
    if _value("FSDP_VERSION") != "2":
        raise UserError(
            f"FSDP1 is not supported. Set fsdp_version: 2 {_IN_CONFIG}; `accelerate to-fsdp2` converts the whole file."
        )
    if _value("FSDP_IGNORED_MODULES") or _on("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD"):
        raise UserError(
            f"fsdp_ignored_modules and fsdp_activation_checkpointing_offload are not supported. Drop them {_IN_CONFIG}."
        )
    settings: dict[str, Any] = {"sharding": "fsdp2"}
    if int(_value("PARALLELISM_CONFIG_DP_REPLICATE_SIZE") or 1) > 1:
        settings["shard_group_size"] = int(_value("PARALLELISM_CONFIG_DP_SHARD_SIZE") or 1)
    if _value("FSDP_RESHARD_AFTER_FORWARD") == "false":
        settings["reshard_after_forward"] = False
    switches = {"cpu_offload": "FSDP_OFFLOAD_PARAMS", "gradient_checkpointing": "FSDP_ACTIVATION_CHECKPOINTING"}
    return settings | {flag: True for flag, name in switches.items() if _on(name)}


def _deepspeed() -> dict[str, Any]:
    settings = {
        "sharding": sharder_for_stage(_value("ACCELERATE_DEEPSPEED_ZERO_STAGE") or 2),
        "deepspeed": _value("ACCELERATE_DEEPSPEED_CONFIG_FILE"),
        "gradient_accumulation_steps": _value("ACCELERATE_GRADIENT_ACCUMULATION_STEPS"),
        "max_grad_norm": _value("ACCELERATE_GRADIENT_CLIPPING"),
    }
    return {name: value for name, value in settings.items() if value is not None}


def deepspeed_offloads() -> dict[str, dict[str, str]]:
    """The launcher's offload settings, as they would stand in the JSON's `zero_optimization`."""
    devices = {
        f"offload_{x}": _value(f"ACCELERATE_DEEPSPEED_OFFLOAD_{x.upper()}_DEVICE") for x in ("optimizer", "param")
    }
    return {name: {"device": device} for name, device in devices.items() if device}
