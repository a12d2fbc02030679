"""A model's layers, which are the units of sharding and of gradient checkpointing."""

from __future__ import annotations

from collections import Counter
from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sharding.errors import UserError


def find_layers(lm: Any) -> list[Any]:
    layers = [module for module in lm.modules() if isinstance(module, GradientCheckpointingLayer)]
    return layers or [module for module in lm.modules() if type(module).__name__ in (lm._no_split_modules or ())]


def separable_layers(lm: Any) -> list[Any]:
    """The outermost layers whose weights nothing else uses. Weights that are tied have to be gathered together."""

    def uses(module: Any) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere, layers = uses(lm), find_layers(lm)
    inner = {module for layer in layers for child in layer.children() for module in child.modules()}
    return [layer for layer in layers if layer not in inner and uses(layer).items() <= everywhere.items()]


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    def forward(*args: Any) -> Any:
        return type(layer).forward(layer, *args, **kwargs)

    return checkpoint(forward, *args, use_reentrant=False) if torch.is_grad_enabled() else forward(*args)


def checkpoint_layers(lm: Any) -> list[Any]:
    """Make each layer recompute its activations in the backward pass. `del layer.forward` undoes it.

    Hugging Face's own way needs training mode, which brings dropout.
    """
    if not (layers := find_layers(lm)):
        raise UserError(f"{type(lm).__name__} names no layers to checkpoint. Pass --gradient_checkpointing false.")
    for layer in layers:
        layer.forward = MethodType(_forward, layer)
    return layers
