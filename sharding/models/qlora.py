"""QLoRA: a frozen base in 4 bits, through bitsandbytes."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from sharding.errors import UserError
from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward
from sharding.options import SharderOptions


def quantization_arguments(options: SharderOptions, device: torch.device) -> dict[str, Any]:
    """The keyword arguments that make `from_pretrained` quantize each weight on `device` as it reads it."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=options.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=options.use_bnb_nested_quant,
        bnb_4bit_compute_dtype=torch.float32,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def is_4bit(layer_or_weight: Any) -> bool:
    """Whether bitsandbytes has quantized this linear layer or weight."""
    return getattr(layer_or_weight, "quant_state", None) is not None


def prepare_4bit(model: Any) -> None:
    """Make a quantized model ready for training. All but its 4-bit weights become float32, as in any other model."""
    layers = [module for module in model.modules() if is_4bit(module)]
    if not layers:
        raise UserError(
            "The model holds no 4-bit bitsandbytes weights, and no other quantization can be trained. "
            "With --load_in_4bit, give the name or folder of an unquantized model."
        )
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not is_4bit(tensor):
            tensor.data = tensor.float()
    for layer in layers:
        layer.compute_dtype = None  # so it computes in the dtype of its input
        layer.compute_type_is_set = True
        # Otherwise, in eval mode, it would repack its weights for a kernel that has no backward.
        layer.support_avx512bf16_for_cpu = False


def follow_autocast(lm: Any) -> list[ForwardPatch]:
    """Patch the 4-bit layers of `lm` to cast their input to autocast's dtype, and return the patches.

    A 4-bit layer returns the dtype of its input, which after a LayerNorm is float32 even under autocast.
    """
    layers = [module for module in lm.modules() if is_4bit(module) and not is_patched(module)]
    return [patched_forward(layer, MethodType(_autocast_forward, layer)) for layer in layers]


def _autocast_forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return type(layer).forward(layer, x)


def dequantized(weight: Any) -> torch.Tensor:
    """The values of a 4-bit weight, in float32."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).float()
