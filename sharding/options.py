"""The flags of a Sharder: layout, precision, optimizer and LoRA."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sharding.errors import UserError
from sharding.flags import FlagGroup, flag
from sharding.peft_settings import plain_peft_config, refuse_unsupported

DEFAULT_LORA_RANK = 16
DEFAULT_LORA_ALPHA = 32
# A Sharder is given these only if it lists them in `supports`.
OPTIONAL = ("load_in_4bit", "cpu_offload", "shard_group_size", "reshard_after_forward", "deepspeed")
BNB_OPTIMIZERS = "bnb_optimizers"  # in `supports`: the optimizer gets unsharded weights, as bitsandbytes' need


def require_group_size(flag_name: str, size: int, world_size: int) -> None:
    """Raise `UserError` unless the ranks divide into groups of `size`, which is the value of `flag_name`."""
    if world_size % size:
        divisors = ", ".join(str(divisor) for divisor in range(1, world_size + 1) if world_size % divisor == 0)
        raise UserError(f"--{flag_name} {size} does not divide the {world_size} rank(s). Give one of {divisors}.")


@dataclass(frozen=True)
class Lora:
    """The LoRA adapter to train. A field that is None takes its default.

    Attributes:
        r: The adapter's rank.
        alpha: The adapter's output is scaled by alpha / r.
        target_modules: The names of the modules that get an adapter.
        settings: Any other fields of peft's `LoraConfig`, such as `{"use_dora": True}`.
    """

    r: int | None = None
    alpha: int | None = None
    target_modules: list[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class LoraOptions(FlagGroup):
    """LoRA: training a small adapter in place of the whole model."""

    use_peft: bool | None = flag(None, "Train a LoRA adapter; by default if any --lora flag is given")
    lora_r: int | None = flag(None, f"The adapter's rank, by default {DEFAULT_LORA_RANK}", minimum=1, maximum=16_384)
    lora_alpha: int | None = flag(
        None, f"The adapter is scaled by alpha / r; by default {DEFAULT_LORA_ALPHA}", minimum=1, maximum=10**6
    )
    lora_target_modules: list[str] | None = flag(
        None, "The modules that get an adapter, or one regex; by default all-linear: each linear layer but the head"
    )
    lora_target_parameters: list[str] | None = flag(
        None, "Weights of no linear layer that get an adapter too, such as mlp.experts.down_proj"
    )
    lora_modules_to_save: list[str] | None = flag(
        None, "Modules that are trained in full and saved with the adapter, such as lm_head"
    )
    use_dora: bool | None = flag(None, "DoRA: also train the norm of each adapted weight's rows")
    use_rslora: bool | None = flag(None, "rsLoRA: scale the adapter by alpha / sqrt(r)")
    lora_dropout: float | None = flag(None, "Accepted with a warning: dropout stays off", minimum=0, maximum=1)
    peft_config: dict[str, Any] | None = flag(
        None, "Any fields of peft's LoraConfig as JSON, or in Python a LoraConfig; the flags above override it"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "peft_config", plain_peft_config(self.peft_config))  # an object becomes a mapping
        super().__post_init__()
        object.__setattr__(self, "peft_config", plain_peft_config(self.peft_config))  # JSON text is one by now
        refuse_unsupported(self.peft_config or {})

    def adapter(self, load_in_4bit: bool) -> Lora | None:
        """The adapter that these flags ask for, if any. `load_in_4bit` asks for one too."""
        lora, dropout = self._merged()
        has_lora_flags = lora != Lora() or self.peft_config is not None
        if self.use_peft is not False:
            if dropout:
                warnings.warn(f"lora_dropout {dropout} has no effect: dropout stays off.", stacklevel=4)
            return lora if self.use_peft or has_lora_flags or load_in_4bit else None
        if load_in_4bit:
            raise UserError("4-bit weights cannot be trained, so --load_in_4bit needs LoRA. Drop --use_peft false.")
        if has_lora_flags:
            warnings.warn("The --lora flags have no effect with --use_peft false.", stacklevel=4)
        return None

    def _merged(self) -> tuple[Lora, float | None]:
        """The adapter of `peft_config` with the flags over it, and the dropout that they ask for."""
        settings = dict(self.peft_config or {})
        switches = {"use_dora": self.use_dora, "use_rslora": self.use_rslora}
        lists = {"target_parameters": self.lora_target_parameters, "modules_to_save": self.lora_modules_to_save}
        for name, value in (switches | lists).items():
            if value:
                settings[name] = value
            elif value is not None:
                settings.pop(name, None)
        for name in switches:
            if not isinstance(settings.get(name, False), bool):  # the text "false" would count as true
                raise UserError(f"{name} in --peft_config must be true or false, without quotes.")

        # These are flags too, so they get the flags' checks.
        flag_names = {"r": "lora_r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
        inner = LoraOptions(**{name: settings.pop(key, None) for key, name in flag_names.items()})
        rank = self.lora_r or inner.lora_r
        alpha = self.lora_alpha or inner.lora_alpha
        lora = Lora(rank, alpha, self.lora_target_modules, settings)
        return lora, inner.lora_dropout if self.lora_dropout is None else self.lora_dropout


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
    sequence_parallel_size: int = flag(
        1, "Split each micro-batch's tokens over this many ranks (Ulysses)", minimum=1, maximum=10**6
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
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = flag("nf4", "With --load_in_4bit, the 4-bit number format")
    use_bnb_nested_quant: bool = flag(False, "With --load_in_4bit, quantize the scales too: 0.4 bits less a weight")
    gradient_checkpointing: bool | None = flag(
        None, "Recompute activations to save memory; by default if a GPU needs it"
    )
    activation_offloading: bool = flag(False, "Keep the activations that the backward pass needs in host memory")
    offload_frozen_models: bool = flag(False, "Keep the reference and reward models in host memory between uses")
    fast_kernels: bool = flag(True, "Use this device's fast paths; they change the result only by rounding")
    torch_compile: bool = flag(False, "Compile the layers for the update; takes a minute or more at the start")

    seed: int = flag(42, "Fixes the data order, the samples and a new adapter's weights", minimum=0, below=2**63)
    optim: Literal["adamw", "sgd", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"] = flag(
        "adamw",
        "The optimizer; sgd has no momentum, and the 8-bit and paged ones are bitsandbytes'",
        synonyms={"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_bnb_8bit": "adamw_8bit"},
    )
    adam_beta1: float = flag(0.9, "AdamW's decay of the first moment", minimum=0, below=1)
    adam_beta2: float = flag(0.999, "AdamW's decay of the second moment", minimum=0, below=1)
    adam_epsilon: float = flag(1e-8, "AdamW's epsilon", minimum=1e-30, maximum=10**6)
    weight_decay: float = flag(0.0, "Applies to matrices, not to biases or norms", minimum=0, maximum=10**6)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 is off", minimum=0, maximum=1e30)

    @property
    def has_8bit_moments(self) -> bool:
        """Whether `optim` keeps AdamW's moments in 8 bits."""
        return self.optim.endswith("_8bit")

    @property
    def asks_for_paging(self) -> bool:
        """Whether `optim` asks for moments that move to the host when the GPU is short of memory."""
        return self.optim.startswith("paged_")


@dataclass(frozen=True, kw_only=True)
class Options(SharderOptions):
    """The first release's name for `SharderOptions`, with the defaults that it had there."""

    seed: int = 0
    max_grad_norm: float = 0.0
