"""QLoRA: a frozen base in 4 bits, through bitsandbytes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from sharding.errors import UserError
from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward
from sharding.models.packed_4bit import PackedLayout, PackedLinear4bit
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


@contextmanager
def packed_loading(device: torch.device) -> Iterator[None]:
    """Make a `from_pretrained` that loads to the host give `PackedLinear4bit` layers, each quantized on `device`.

    If it loaded to a GPU itself, transformers would first reserve the whole model's memory there.
    """
    from bitsandbytes.functional import quantize_4bit
    from bitsandbytes.nn import Params4bit

    def pack(layer: Any, name: str, weight: Any) -> Any:
        if not isinstance(weight, Params4bit):
            return None
        if weight.is_meta:
            weight.bnb_quantized = True  # so that transformers hands over the matrix as it is in the file
            return None
        codes = weight
        state = weight.quant_state  # which a file of 4-bit weights has
        if state is None:
            matrix = weight.data.to(device).contiguous()
            codes, state = quantize_4bit(
                matrix, compress_statistics=weight.compress_statistics, quant_type=weight.quant_type
            )
        PackedLinear4bit.convert(layer, PackedLayout.of(codes, state))
        packed: Any = nn.Parameter(layer.layout.pack(codes, state), requires_grad=False)
        packed._is_hf_initialized = True
        return packed

    with nn.modules.module.register_module_parameter_registration_hook(pack):
        yield


def is_4bit(layer: Any) -> bool:
    """Whether this is a linear layer in 4 bits, be it packed or bitsandbytes' own."""
    return isinstance(layer, PackedLinear4bit) or getattr(layer, "quant_state", None) is not None


def layers_in_4bit(model: Any) -> dict[str, Any]:
    """The 4-bit layers of `model`, by the names of their weights."""
    return {f"{name}.weight": module for name, module in model.named_modules() if is_4bit(module)}


def prepare_4bit(model: Any) -> None:
    """Make a quantized model ready for training. All but its 4-bit weights become float32, as in any other model."""
    layers = layers_in_4bit(model).values()
    if not layers:
        raise UserError(
            "The model holds no 4-bit bitsandbytes weights, and no other quantization can be trained. "
            "With --load_in_4bit, give the name or folder of an unquantized model."
        )
    for layer in layers:
        if layer.weight.is_floating_point():  # by bnb_4bit_quant_storage. A cast would destroy the codes
            layer.weight.data = layer.weight.data.view(torch.uint8).view(-1, 1)
            layer.weight.quant_storage = torch.uint8
        layer.compute_dtype = None  # so it computes in the dtype of its input
        layer.compute_type_is_set = True
        # Otherwise, in eval mode, it would repack its weights for a kernel that has no backward.
        layer.support_avx512bf16_for_cpu = False
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.float()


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


def dequantized(layer: Any, weight: Tensor) -> Tensor:
    """The float32 matrix, (outputs, inputs), that the unsharded `weight` of a 4-bit `layer` stands for."""
    from bitsandbytes.functional import dequantize_4bit

    if isinstance(layer, PackedLinear4bit):
        return layer.layout.dequantize(weight, torch.float32)
    return dequantize_4bit(weight.data, layer.quant_state).float()


def is_stored_transposed(layer: Any) -> bool:
    """Whether the 4-bit `layer` replaces a `Conv1D`, as in GPT-2, whose matrix is (inputs, outputs)."""
    return issubclass(getattr(layer, "source_cls", nn.Linear), Conv1D)
