"""Gradient checkpointing, in a wrapper around each layer that also casts the layer's weights and runs it compiled.

One wrapper does all three, because a recomputation has to cast and compile just as the forward pass did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from sharding.errors import UserError
from sharding.models.forward_patch import ForwardPatch, patched_forward
from sharding.models.layers import find_layers
from sharding.models.mixed_precision import weight_owners, weights_as

TilesMlp = Callable[[Any, torch.Tensor], bool]  # of a layer and its hidden states


class _LayerSettings(NamedTuple):
    dtype: torch.dtype | None
    compiled: bool


_DEFAULT_SETTINGS = _LayerSettings(dtype=None, compiled=False)
_current_settings = ContextVar("layer_settings", default=_DEFAULT_SETTINGS)


@contextmanager
def layer_settings(dtype: torch.dtype | None, compiled: bool) -> Iterator[None]:
    """Set how the layers that `wrap_layers` has patched compute within this block.

    Args:
        dtype: What each layer casts its weights to, or None for no cast.
        compiled: Whether a layer that has a compiled `forward` runs it.
    """
    token = _current_settings.set(_LayerSettings(dtype, compiled))
    try:
        yield
    finally:
        _current_settings.reset(token)


def pass_dtype() -> torch.dtype | None:
    """The dtype that the running forward pass casts weights to, if any. A recomputation has to cast them again."""
    return _current_settings.get().dtype


def wrap_layers(lm: Any, checkpointing: bool, compiling: bool, tiles_mlp: TilesMlp) -> list[ForwardPatch]:
    """Patch each layer to follow `layer_settings`, and return the patches.

    Hugging Face's own gradient checkpointing is not used because it needs training mode, which switches dropout on.

    Args:
        lm: A Hugging Face model.
        checkpointing: Whether each layer recomputes its activations in the backward pass.
        compiling: Whether each layer gets a `torch.compile`d `forward` beside its eager one.
        tiles_mlp: Says for which inputs a layer tiles its MLP. It then runs eagerly, as each number of tiles would be
            compiled anew.
    """
    layers = find_layers(lm)
    for flag, is_requested in (("gradient_checkpointing", checkpointing), ("torch_compile", compiling)):
        if is_requested and not layers:
            raise UserError(f"{type(lm).__name__} names no layers, which --{flag} needs. Pass --{flag} false.")
    patches = []
    for layer in layers:
        forward = _make_layer_forward(layer, checkpointing, compiling, tiles_mlp)
        patches.append(patched_forward(layer, MethodType(forward, layer)))
    return patches


def _make_layer_forward(layer: Any, checkpointing: bool, compiling: bool, tiles_mlp: TilesMlp) -> Callable[..., Any]:
    owners = weight_owners(layer)
    eager_forward = type(layer).forward
    compiled_forward = eager_forward
    if compiling:
        # Shapes are dynamic because every micro-batch has another length.
        # Rounding as eager mode does keeps the policy and the reference equal.
        compiled_forward = torch.compile(eager_forward, dynamic=True, options={"emulate_precision_casts": True})

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        settings = _current_settings.get()  # read now, as a recomputation comes later and in another thread
        chosen_forward = eager_forward
        if settings.compiled and not tiles_mlp(layer, args[0] if args else kwargs["hidden_states"]):
            chosen_forward = compiled_forward

        def compute(*args: Any) -> Any:
            with weights_as(owners, settings.dtype):
                return chosen_forward(layer, *args, **kwargs)

        if checkpointing and torch.is_grad_enabled():
            return checkpoint(compute, *args, use_reentrant=False)
        return compute(*args)

    return forward
