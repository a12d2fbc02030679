"""Reading a user's DeepSpeed JSON. The keys that affect the result become flags, and the engine gets the rest."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from sharding.distributed.parallelism_config import checked_size
from sharding.errors import UserError
from sharding.flags import without_repeated_keys

# A dotted path in the JSON, and the flag that takes its value.
_FLAG_FOR_PATH = {
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "torch_autocast.enabled": "bf16",
    "gradient_clipping": "max_grad_norm",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
# For each section that has a "type": the flag that it sets, and the flag's value for each type in lower case.
_FLAG_FOR_TYPE = {
    "optimizer": ("optim", {"adam": "adamw", "adamw": "adamw", "sgd": "sgd"}),
    "scheduler": (
        "lr_scheduler_type",
        {"warmuplr": "constant_with_warmup", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"},
    ),
}
# The top-level keys that the engine does not get.
_FLAG_KEYS = {path.partition(".")[0] for path in _FLAG_FOR_PATH} | {"train_batch_size", "fp16"}
# With these the engine would average gradients over fewer ranks. Sequence parallelism is done outside it.
_FLAG_KEYS |= {"sequence_parallel_size", "data_parallel_size"}

_USE_FSDP2 = "For hybrid sharding, use --sharding fsdp2 with --shard_group_size."
_CHANGES_RESULT = "It would change the result."
# For each path: the values that are accepted, and the remedy for any other.
_RESTRICTED_PATHS: dict[str, tuple[tuple[Any, ...], str]] = {
    "fp16.enabled": ((False,), "Use bf16."),
    "torch_autocast.dtype": (("bfloat16", "bf16"), "Use bfloat16."),
    "optimizer.params.adam_w_mode": ((True,), "Weight decay is AdamW's."),
    "optimizer.params.momentum": ((0,), "SGD has none here; use AdamW."),
    "scheduler.params.warmup_min_lr": ((0,), "The warm-up starts at 0."),
    "scheduler.params.warmup_min_ratio": ((0,), "The warm-up starts at 0."),
    "scheduler.params.cos_min_ratio": ((0,), "The cosine ends at 0."),
    "scheduler.params.warmup_type": (("linear",), "The warm-up is linear."),
    "tensor_parallel.autotp_size": ((0, 1), "There is no tensor parallelism. Use ZeRO stage 3."),
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), "Offload to cpu."),
    "zero_optimization.offload_optimizer.ratio": ((1,), "Offload all of it."),
    "zero_optimization.offload_param.device": (("none", "cpu"), "Offload to cpu."),
    "zero_optimization.zero_hpz_partition_size": ((0, 1), _USE_FSDP2),
    "zero_optimization.mics_shard_size": ((-1,), _USE_FSDP2),
    "zero_optimization.zero_quantized_weights": ((False,), _CHANGES_RESULT),
    "zero_optimization.zero_quantized_nontrainable_weights": ((False,), _CHANGES_RESULT),
    "zero_optimization.zero_quantized_gradients": ((False,), _CHANGES_RESULT),
}


def read_deepspeed_json(path: str) -> dict[str, Any]:
    """Read a DeepSpeed JSON file, leaving out every key whose value is "auto"."""
    try:
        config = json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_without_auto)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the DeepSpeed config {path}: {error}. Give a JSON file.") from error
    if not isinstance(config, dict):
        raise UserError(f"The DeepSpeed config {path} is not a JSON object. Give one with a zero_optimization key.")
    return config


def sharder_for_stage(stage: Any) -> str:
    """The value of `--sharding` for a ZeRO stage, which may be a number or a string."""
    if str(stage) not in ("0", "1", "2", "3"):
        raise UserError(f"There is no ZeRO stage {stage!r}. Give 0, 1, 2 or 3.")
    return "ddp" if int(stage) == 0 else f"zero{stage}"


def sequence_parallel_size_in(config: dict[str, Any], world_size: int | None) -> int:
    """The JSON's `sequence_parallel_size`, or 1. A `data_parallel_size` beside it has to make up any `world_size`."""
    if config.get("sequence_parallel_size") is None:
        return 1
    size = checked_size("DeepSpeed's sequence_parallel_size", config["sequence_parallel_size"])
    if size > 1 and config.get("data_parallel_size") is not None:
        total = size * checked_size("DeepSpeed's data_parallel_size", config["data_parallel_size"])
        if world_size not in (None, 1, total):  # one process may only be planning a launch
            raise UserError(
                f"DeepSpeed's data_parallel_size times its sequence_parallel_size is {total}, but this launch has "
                f"{world_size} ranks. Drop data_parallel_size, or change the number of processes."
            )
    return size


def flags_from_deepspeed_json(
    config: dict[str, Any], data_parallel_size: int | None, default_sharder: str
) -> dict[str, Any]:
    """The flag values, by name, that a DeepSpeed JSON asks for, but for `sequence_parallel_size`.

    Args:
        config: The JSON, as `read_deepspeed_json` returns it.
        data_parallel_size: The ranks over the sequence-parallel size. `train_batch_size` is divided among these. With
            None, it is not read.
        default_sharder: The value of `--sharding` if the JSON has a `zero_optimization` section without a stage.
    """
    _refuse_unsupported(config)
    settings: dict[str, Any] = {}
    for path, flag in _FLAG_FOR_PATH.items():
        value = _lookup(config, path)
        if value is None:
            continue
        if value or flag not in settings:  # any of three keys switches bf16 on, and no other switches it off again
            settings[flag] = value
    settings |= _optimizer_and_scheduler_types(config)

    betas = _lookup(config, "optimizer.params.betas")
    if isinstance(betas, list):
        settings.update(zip(("adam_beta1", "adam_beta2"), betas, strict=False))
    train_batch_size = config.get("train_batch_size")
    if train_batch_size and data_parallel_size:
        settings |= _split_batch_size(train_batch_size, data_parallel_size, settings)
    stage = _lookup(config, "zero_optimization.stage") if "zero_optimization" in config else 0
    settings["sharding"] = default_sharder if stage is None else sharder_for_stage(stage)
    return settings


def without_flag_keys(config: dict[str, Any]) -> dict[str, Any]:
    """What the DeepSpeed engine gets of `config`: all but the keys that become flags. Unsupported settings raise."""
    _refuse_unsupported(config)
    engine_config = {key: value for key, value in config.items() if key not in _FLAG_KEYS}
    passes = _lookup(config, "compile.passes")
    if isinstance(passes, list) and "autosp" in passes:  # DeepSpeed's own way to apply `sequence_parallel_size`
        del engine_config["compile"]
    return engine_config


def _without_auto(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section = without_repeated_keys(pairs)
    return {key: value for key, value in section.items() if value != "auto"}


def _lookup(config: Any, path: str) -> Any:
    """The value at a dotted path, or None if there is none."""
    for key in path.split("."):
        if not isinstance(config, dict):
            return None
        config = config.get(key)
    return config


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for path, (accepted, remedy) in _RESTRICTED_PATHS.items():
        value = _lookup(config, path)
        if value is not None and value not in accepted:
            raise UserError(f"DeepSpeed's {path} = {json.dumps(value)} is not supported. {remedy}")


def _optimizer_and_scheduler_types(config: dict[str, Any]) -> dict[str, str]:
    settings = {}
    for section, (flag, value_for_type) in _FLAG_FOR_TYPE.items():
        type_name = _lookup(config, f"{section}.type")
        if not type_name:
            continue
        if str(type_name).lower() not in value_for_type:
            raise UserError(f"DeepSpeed's {section} {type_name} is not supported. Drop it, and choose with --{flag}.")
        settings[flag] = value_for_type[type_name.lower()]
    return settings


def _split_batch_size(total: Any, ranks: int, settings: dict[str, Any]) -> dict[str, int]:
    """Solve total = micro-batch size * accumulation steps * `ranks` for whichever of the two `settings` lacks."""
    microbatch_size = settings.get("per_device_train_batch_size")
    accumulation_steps = settings.get("gradient_accumulation_steps")
    if all(isinstance(number, int) for number in (total, microbatch_size or 1, accumulation_steps or 1)):
        if not microbatch_size:
            microbatch_size = max(1, total // (ranks * (accumulation_steps or 1)))
        if not accumulation_steps:
            accumulation_steps = total // (ranks * microbatch_size)
        if microbatch_size * accumulation_steps * ranks == total:
            return {"per_device_train_batch_size": microbatch_size, "gradient_accumulation_steps": accumulation_steps}
    raise UserError(
        f"DeepSpeed's train_batch_size {total!r} is not the micro-batch size times the accumulation steps times "
        f'{ranks} data-parallel rank(s). Set it to "auto".'
    )
