"""Halving a layer's activations without repeating a matrix product: its norms and its gate are done again instead."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP

from sharding.models.layers import find_layers, has_forward_of


def make_lean(lm: Any) -> list[Any]:
    """For float32 weights that are always at hand. Returns the modules for which `del module.forward` undoes it."""
    forwards: dict[Any, Callable[..., Any]] = {}
    for layer in find_layers(lm):
        forwards |= {module: _norm for module in layer.modules() if type(module).__name__.endswith("RMSNorm")}
        forwards |= {module: _gated for module in layer.modules() if has_forward_of(module, LlamaMLP)}
        forwards[layer] = _layer
    modules = [module for module in forwards if "forward" not in vars(module)]
    for module in modules:
        module.forward = MethodType(forwards[module], module)
    return modules


def _layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return type(layer).forward(layer, *args, **kwargs)
    with torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack()):
        return type(layer).forward(layer, *args, **kwargs)


def _norm(norm: Any, *args: Any, **kwargs: Any) -> Any:
    return _redone(partial(type(norm).forward, norm, **kwargs), *args)


def _gated(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_redone(lambda gate, up: mlp.act_fn(gate) * up, mlp.gate_proj(x), mlp.up_proj(x)))


def _redone(function: Callable[..., Any], *inputs: Any) -> Any:
    """Only the inputs are kept. The output carries the way to make it again, for whoever would keep that."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    if isinstance(output, Tensor):
        output.redo = cache(torch.no_grad()(lambda: function(*inputs)))  # type: ignore[attr-defined]
    return output


def _pack(x: Tensor) -> Callable[[], Tensor]:
    whole = x if x._base is None else x._base  # a linear layer keeps a view of its input
    if (redo := getattr(whole, "redo", None)) and not whole._version:
        layout = x.shape, x.stride(), x.storage_offset()
        return lambda: redo().as_strided(*layout)
    kept = x.detach()  # or an output would keep its own graph alive
    return lambda: kept
