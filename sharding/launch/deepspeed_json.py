"""A user's DeepSpeed JSON. What bears on the result becomes flags, and the engine gets the rest."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from sharding.errors import UserError

_FLAGS = {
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
_CHOICES = {
    "optimizer": ("optim", {"adam": "adamw", "adamw": "adamw", "sgd": "sgd"}),
    "scheduler": (
        "lr_scheduler_type",
        {"warmuplr": "constant_with_warmup", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"},
    ),
}
_TRANSLATED = {path.partition(".")[0] for path in _FLAGS} | {"train_batch_size", "fp16"}

_HYBRID = "For hybrid sharding, use --sharding fsdp2 with --shard_group_size."
_DATA_PARALLEL = "Only data parallelism is supported."
# For each key: the values that ask for nothing, and the remedy for any other.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "fp16.enabled": ((False,), "Use bf16."),
    "torch_autocast.dtype": (("bfloat16", "bf16"), "Use bfloat16."),
    "optimizer.params.adam_w_mode": ((True,), "Weight decay is AdamW's."),
    "optimizer.params.momentum": ((0,), "SGD has none here; use AdamW."),
    "scheduler.params.warmup_min_lr": ((0,), "The warm-up starts at 0."),
    "scheduler.params.warmup_min_ratio": ((0,), "The warm-up starts at 0."),
    "scheduler.params.cos_min_ratio": ((0,), "The cosine ends at 0."),
    "scheduler.params.warmup_type": (("linear",), "The warm-up is linear."),
    "sequence_parallel_size": ((1,), _DATA_PARALLEL),
    "tensor_parallel.autotp_size": ((0, 1), _DATA_PARALLEL),
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), "Offload to cpu."),
    "zero_optimization.offload_optimizer.ratio": ((1,), "Offload all of it."),
    "zero_optimization.offload_param.device": (("none", "cpu"), "Offload to cpu."),
    "zero_optimization.zero_hpz_partition_size": ((0, 1), _HYBRID),
    "zero_optimization.mics_shard_size": ((-1,), _HYBRID),
    **{
        f"zero_optimization.zero_quantized_{what}": ((False,), "It would change the result.")
        for what in ("weights", "nontrainable_weights", "gradients")
    },
}


def read_json(path: str) -> dict[str, Any]:
    """Without the keys whose value is "auto"."""
    try:
        config = json.loads(
            Path(path).expanduser().read_bytes(),
            object_hook=lambda keys: {k: v for k, v in keys.items() if v != "auto"},
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the DeepSpeed config {path}: {error}. Give a JSON file.") from error
    if not isinstance(config, dict):
        raise UserError(f"The DeepSpeed config {path} is not a JSON object. Give one with a zero_optimization key.")
    return config


def _find(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for path, (harmless, remedy) in _REFUSED.items():
        if (value := _find(config, path)) not in (None, *harmless):
            raise UserError(f"DeepSpeed's {path} = {json.dumps(value)} is not supported. {remedy}")


def sharder_for_stage(stage: Any) -> str:
    if str(stage) not in ("0", "1", "2", "3"):
        raise UserError(f"There is no ZeRO stage {stage!r}. Give 0, 1, 2 or 3.")
    return f"zero{stage}" if int(stage) else "ddp"


def implied_by_json(config: dict[str, Any], ranks: int, sharder: str) -> dict[str, Any]:
    """The flags' values that `config` stands for. `sharder` holds if its ZeRO stage is left open."""
    _refuse_unsupported(config)
    settings: dict[str, Any] = {}
    for path, flag in _FLAGS.items():
        if (value := _find(config, path)) is not None:
            settings[flag] = value or settings.get(flag, value)  # any of the three ways switches bf16 on
    for section, (flag, kinds) in _CHOICES.items():
        if kind := _find(config, f"{section}.type"):
            if str(kind).lower() not in kinds:
                raise UserError(f"DeepSpeed's {section} {kind} is not supported. Drop it, and choose with --{flag}.")
            settings[flag] = kinds[kind.lower()]
    if isinstance(betas := _find(config, "optimizer.params.betas"), list):
        settings |= zip(("adam_beta1", "adam_beta2"), betas, strict=False)
    if total := config.get("train_batch_size"):
        settings |= _batch(total, ranks, settings)
    stage = _find(config, "zero_optimization.stage") if "zero_optimization" in config else 0
    return settings | {"sharding": sharder if stage is None else sharder_for_stage(stage)}


def _batch(total: Any, ranks: int, settings: dict[str, Any]) -> dict[str, int]:
    size, steps = settings.get("per_device_train_batch_size"), settings.get("gradient_accumulation_steps")
    if all(isinstance(number, int) for number in (total, size or 1, steps or 1)):
        size = size or max(1, total // (ranks * (steps or 1)))
        steps = steps or total // (ranks * size)
        if size * steps * ranks == total:
            return {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
    raise UserError(
        f"DeepSpeed's train_batch_size {total!r} is not the micro-batch size times the accumulation steps times "
        f'{ranks} rank(s). Set it to "auto".'
    )


def for_engine(config: dict[str, Any]) -> dict[str, Any]:
    """What is left of `config` once the flags have their part."""
    _refuse_unsupported(config)
    return {key: value for key, value in config.items() if key not in _TRANSLATED}
