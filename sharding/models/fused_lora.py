"""A LoRA layer whose second matmul also scales and adds. peft makes two more passes over the layer's output."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import Tensor, nn

from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward


def fuse_lora(lm: Any) -> list[ForwardPatch]:
    """Patch the plain LoRA layers of `lm`, and return the patches.

    The weights have to be unsharded, because `lora_B` is not called, and so its hooks could not gather them.
    """
    from peft.tuners.lora import Linear

    layers = [module for module in lm.modules() if type(module) is Linear and _is_plain(module)]
    head = lm.get_output_embeddings()  # it is applied in chunks, by a patch of its own
    return [patched_forward(layer, MethodType(_fused_forward, layer)) for layer in layers if layer is not head]


def _is_plain(layer: Any) -> bool:
    """Whether it has one adapter, with no bias and no variant such as DoRA, on an ordinary linear layer."""
    if is_patched(layer) or type(layer.base_layer) is not nn.Linear or layer.lora_variant:
        return False
    return len(layer.lora_B) == 1 and all(linear.bias is None for linear in layer.lora_B.values())


def _fused_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    [(name, lora_b)] = layer.lora_B.items()
    if args or kwargs or layer.disable_adapters or layer.merged or layer.active_adapters != [name]:
        return type(layer).forward(layer, x, *args, **kwargs)
    flat_x = x.reshape(-1, x.shape[-1])  # Autograd would copy an output that is a view, to change it in place
    output = layer.base_layer(flat_x)
    low_rank = layer.lora_A[name](layer.lora_dropout[name](flat_x))  # [tokens, rank]
    output.addmm_(low_rank, lora_b.weight.T.to(output.dtype), alpha=layer.scaling[name])
    return output.view(*x.shape[:-1], output.shape[-1])
