"""Gradient checkpointing, applied from outside: Hugging Face's own needs training mode, which brings dropout."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sharding.errors import UserError


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    def forward(*args: Any) -> Any:
        return type(layer).forward(layer, *args, **kwargs)

    return checkpoint(forward, *args, use_reentrant=False) if torch.is_grad_enabled() else forward(*args)


def checkpoint_layers(lm: Any) -> list[Any]:
    """Make each layer recompute its activations in the backward pass. `del layer.forward` undoes it."""
    layers = [module for module in lm.modules() if isinstance(module, GradientCheckpointingLayer)]
    layers = layers or [module for module in lm.modules() if type(module).__name__ in (lm._no_split_modules or ())]
    if not layers:
        raise UserError(f"{type(lm).__name__} names no layers to checkpoint. Pass --gradient_checkpointing false.")
    for layer in layers:
        layer.forward = MethodType(_forward, layer)
    return layers
