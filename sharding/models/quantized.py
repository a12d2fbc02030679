"""QLoRA: a frozen base in 4 bits, through bitsandbytes."""

from __future__ import annotations

from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from sharding.errors import UserError


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError("--load_in_4bit needs bitsandbytes. Install the extra: pip install '.[bitsandbytes]'")


def loading_options(device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`, which then quantizes each weight as it reads it."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    return {"quantization_config": config, "device_map": {"": device}}


def is_4bit(layer_or_weight: Any) -> bool:
    return getattr(layer_or_weight, "quant_state", None) is not None


def prepare_4bit(model: Any) -> None:
    """Everything but the 4-bit weights becomes float32, as in any other model."""
    if not (layers := [module for module in model.modules() if is_4bit(module)]):
        raise UserError(
            "The model holds no 4-bit bitsandbytes weights, and no other quantization can be trained. "
            "With --load_in_4bit, give the name or folder of an unquantized model."
        )
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not is_4bit(tensor):
            tensor.data = tensor.float()
    for layer in layers:
        layer.compute_dtype = None  # that of its input
        layer.compute_type_is_set = True
        layer.support_avx512bf16_for_cpu = False  # in eval mode it would repack them for a kernel with no backward


def follow_autocast(lm: Any) -> list[Any]:
    """A 4-bit layer returns the dtype of its input, which after a LayerNorm is float32 even under autocast.

    Returns the modules for which `del module.forward` undoes it.
    """
    layers = [module for module in lm.modules() if is_4bit(module) and "forward" not in vars(module)]
    for layer in layers:
        layer.forward = MethodType(_forward, layer)
    return layers


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return type(layer).forward(layer, x)


def dequantized(weight: Any) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).float()
