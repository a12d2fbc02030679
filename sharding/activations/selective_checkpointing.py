"""Selective checkpointing: halving a layer's saved activations without repeating a matmul.

Only the cheap operations are recomputed in the backward pass: the norms, and the MLP's `act(gate) * up`.
`torch.utils.checkpoint` drops their intermediate values, but the next linear layer would still save their output.
So each such output carries a function that recomputes it, and a saved-tensor hook keeps that function in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP

from sharding.activations.activation_offloading import save_tensor
from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward
from sharding.models.layers import find_layers, has_forward_of


def checkpoint_selectively(lm: Any) -> list[ForwardPatch]:
    """Patch the layers of `lm` and their norms and MLPs, and return the patches.

    The weights have to be float32 and unsharded, as a recomputation neither casts nor gathers them.
    """
    forwards: dict[Any, Callable[..., Any]] = {}
    for layer in find_layers(lm):
        for module in layer.modules():
            if has_forward_of(module, LlamaMLP):
                forwards[module] = _gated_mlp_forward
            elif type(module).__name__.endswith("RMSNorm"):
                forwards[module] = _norm_forward
        forwards[layer] = _layer_forward
    modules = [module for module in forwards if not is_patched(module)]
    return [patched_forward(module, MethodType(forwards[module], module)) for module in modules]


def _layer_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return type(layer).forward(layer, *args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        return type(layer).forward(layer, *args, **kwargs)


def _norm_forward(norm: Any, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(norm).forward, norm, **kwargs)
    return _call_recomputable(forward, *args)


def _gated_mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    def apply_gate(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.act_fn(gate) * up

    gated = _call_recomputable(apply_gate, mlp.gate_proj(x), mlp.up_proj(x))
    return mlp.down_proj(gated)


def _call_recomputable(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function`, saving only its inputs for backward. The output gets a `recompute` attribute for `_pack`."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    if isinstance(output, Tensor) and all(isinstance(value, Tensor) for value in inputs):
        saved_inputs = [save_tensor(tensor) for tensor in inputs]

        @cache  # several linear layers may save the same output
        @torch.no_grad()
        def recompute() -> Tensor:
            return function(*(get_tensor() for get_tensor in saved_inputs))

        output.recompute = recompute  # type: ignore[attr-defined]
    return output


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    """What autograd saves in place of `tensor`: a function that returns it, by recomputation if it can."""
    base = tensor if tensor._base is None else tensor._base  # a linear layer saves a view of its input
    recompute = getattr(base, "recompute", None)
    if recompute and base._version == 0:  # a later version has been changed in place
        view_layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: recompute().as_strided(*view_layout)
    return save_tensor(tensor)


def _unpack(get_tensor: Callable[[], Tensor]) -> Tensor:
    return get_tensor()
