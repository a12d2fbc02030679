"""The flags of a Sharder: layout, precision, optimizer and LoRA."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Literal

from sharding.errors import UserError
from sharding.flags import FlagGroup, flag

DEFAULT_LORA_RANK = 16
DEFAULT_LORA_ALPHA = 32
# A Sharder is given these only if it lists them in `supports`.
OPTIONAL = ("load_in_4bit", "cpu_offload", "shard_group_size", "reshard_after_forward", "deepspeed")


@dataclass(frozen=True)
class Lora:
    """The LoRA adapter to train. A field that is None takes its default.

    Attributes:
        r: The adapter's rank.
        alpha: The adapter's output is scaled by alpha / r.
        target_modules: The names of the modules that get an adapter.
    """

    r: int | None = None
    alpha: int | None = None
    target_modules: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class LoraOptions(FlagGroup):
    """LoRA: training a small adapter in place of the whole model."""

    use_peft: bool | None = flag(None, "Train a LoRA adapter; by default if any --lora flag is given")
    lora_r: int | None = flag(None, f"The adapter's rank, by default {DEFAULT_LORA_RANK}", minimum=1, maximum=16_384)
    lora_alpha: int | None = flag(
        None, f"The adapter is scaled by alpha / r; by default {DEFAULT_LORA_ALPHA}", minimum=1, maximum=10**6
    )
    lora_target_modules: list[str] | None = flag(
        None, "The modules that get an adapter; by default all-linear, which is each linear layer but the head"
    )

    def adapter(self, load_in_4bit: bool) -> Lora | None:
        """The adapter that these flags ask for, if any. `load_in_4bit` asks for one too."""
        lora = Lora(self.lora_r, self.lora_alpha, self.lora_target_modules)
        has_lora_flags = lora != Lora()
        if self.use_peft is not False:
            return lora if self.use_peft or has_lora_flags or load_in_4bit else None
        if load_in_4bit:
            raise UserError("4-bit weights cannot be trained, so --load_in_4bit needs LoRA. Drop --use_peft false.")
        if has_lora_flags:
            warnings.warn("The --lora flags have no effect with --use_peft false.", stacklevel=4)
        return None


@dataclass(frozen=True, kw_only=True)
class SharderOptions(FlagGroup):
    """Sharding, precision and the optimizer.

    Attributes:
        lora: The adapter to train, or None to train every weight. On the command line, the LoRA flags set it.
    """

    lora: Lora | None = None

    sharding: str = flag(
        "auto", "none, ddp, fsdp2, zero1, zero2, zero3 or module:Class; auto is fsdp2 on several ranks"
    )
    shard_group_size: int | None = flag(
        None,
        "fsdp2: shard the model over this many ranks, and replicate that (hybrid sharding)",
        minimum=1,
        maximum=10**6,
    )
    reshard_after_forward: bool | None = flag(None, "fsdp2: with false, a layer stays gathered for its backward pass")
    cpu_offload: bool = flag(False, "Keep the optimizer state, and under fsdp2 and zero3 the weights, on the CPU")
    deepspeed: str | None = flag(None, "A DeepSpeed JSON file; flags override it")
    gather_for_generation: bool = flag(
        True,
        "Gather the unsharded model in each rank for sampling; with false it stays sharded",
        alias="ds3_gather_for_generation",
    )
    ddp_timeout: int = flag(1800, "Seconds that a rank waits for the others", minimum=1, maximum=10**9)

    use_cpu: bool = flag(False, "Stay on the CPU even if there is a GPU")
    bf16: bool | None = flag(None, "Compute in bf16, with float32 master weights; by default on a GPU that has it")
    load_in_4bit: bool = flag(False, "QLoRA: train an adapter on a base quantized to 4 bits; needs bitsandbytes")
    gradient_checkpointing: bool | None = flag(
        None, "Recompute activations to save memory; by default if a GPU needs it"
    )
    offload_frozen_models: bool = flag(False, "Keep the reference and reward models in host memory between uses")
    fast_kernels: bool = flag(True, "Use this device's fast paths; they change the result only by rounding")
    torch_compile: bool = flag(False, "Compile the layers for the update; takes a minute or more at the start")

    seed: int = flag(42, "Fixes the data order, the samples and a new adapter's weights", minimum=0, below=2**63)
    optim: Literal["adamw", "sgd"] = flag(
        "adamw", "The optimizer; sgd has no momentum", synonyms={"adamw_torch": "adamw", "adamw_torch_fused": "adamw"}
    )
    adam_beta1: float = flag(0.9, "AdamW's decay of the first moment", minimum=0, below=1)
    adam_beta2: float = flag(0.999, "AdamW's decay of the second moment", minimum=0, below=1)
    adam_epsilon: float = flag(1e-8, "AdamW's epsilon", minimum=1e-30, maximum=10**6)
    weight_decay: float = flag(0.0, "Applies to matrices, not to biases or norms", minimum=0, maximum=10**6)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 is off", minimum=0, maximum=1e30)


@dataclass(frozen=True, kw_only=True)
class Options(SharderOptions):
    """The first release's name for `SharderOptions`, with the defaults that it had there."""

    seed: int = 0
    max_grad_norm: float = 0.0
