"""What a Sharder is asked for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Lora:
    """The adapter to train. `None` stands for the default."""

    r: int | None = None
    alpha: int | None = None
    target_modules: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of the same names. `None` leaves the choice to the device or the Sharder."""

    use_cpu: bool = False
    bf16: bool | None = None
    gradient_checkpointing: bool | None = None
    lora: Lora | None = None
    seed: int = 0
    optim: str = "adamw"
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 0.0
    gather_for_generation: bool = True
    fast_kernels: bool = True
    torch_compile: bool = False
    offload_frozen_models: bool = False
    ddp_timeout: int = 1800
    # These are refused unless the Sharder lists them in `supports`.
    load_in_4bit: bool = False
    cpu_offload: bool = False
    shard_group_size: int | None = None
    reshard_after_forward: bool | None = None
    deepspeed: str | None = None


OPTIONAL = ("load_in_4bit", "cpu_offload", "shard_group_size", "reshard_after_forward", "deepspeed")
