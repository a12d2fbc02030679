"""Running the MLP of a long pass on one tile of tokens at a time (arXiv 2506.13996).

Each tile is checkpointed, so only one tile's intermediate values exist at a time, forward and backward. Inside a
checkpointed layer that costs no further matmul: the layer's recomputation stops at the MLP, and the tiles do the rest.

DeepSpeed's `TiledMLP` is not used because it makes a backward pass of its own for each tile, and so needs all ranks to
have as many. Here a weight gets one gradient, in the same order as without tiles, which ZeRO's buckets depend on.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from operator import call
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from sharding.activations.activation_limits import mlp_tile_tokens
from sharding.activations.gradient_checkpointing import pass_dtype
from sharding.models.forward_patch import ForwardPatch, wrapped_forward
from sharding.models.layers import dense_mlps
from sharding.models.mixed_precision import weight_owners, weights_as


class MlpTiling:
    """Tiles the dense MLPs of one model.

    Args:
        lm: A Hugging Face model that has been placed.
        device: The device that it computes on.
        with_gradients: Whether passes with gradients are tiled too. Their MLPs are then recomputed.
    """

    def __init__(self, lm: Any, device: torch.device, with_gradients: bool) -> None:
        self._with_gradients = with_gradients
        on_gpu = device.type == "cuda"
        self._tile_tokens = {
            mlp: mlp_tile_tokens(mlp.down_proj.in_features, on_gpu) for mlp in dense_mlps(lm) if _is_self_contained(mlp)
        }

    def patch(self) -> list[ForwardPatch]:
        """Patch the MLPs, and return the patches. A tile goes through whatever `forward` an MLP has by now."""
        return [
            wrapped_forward(mlp, partial(_mlp_forward, tile_tokens, self._with_gradients))
            for mlp, tile_tokens in self._tile_tokens.items()
        ]

    def applies_to(self, layer: nn.Module, hidden: Tensor) -> bool:
        """Whether `layer` would tile its MLP if it were called now with `hidden`, [..., hidden size]."""
        tile_sizes = [self._tile_tokens[child] for child in layer.children() if child in self._tile_tokens]
        return any(_tile_count(hidden, tile_tokens, self._with_gradients) > 1 for tile_tokens in tile_sizes)


def _is_self_contained(mlp: nn.Module) -> bool:
    """Whether no module inside has a hook. One that gathers weights would hang ranks that have unequal tile counts."""
    inner_modules = [module for child in mlp.children() for module in child.modules()]
    return not any(module._forward_pre_hooks or module._forward_hooks for module in inner_modules)


def _tile_count(hidden: Tensor, tile_tokens: int, with_gradients: bool) -> int:
    if torch.is_grad_enabled() and not with_gradients:
        return 1
    return math.ceil(hidden.shape[:-1].numel() / tile_tokens)


def _mlp_forward(
    tile_tokens: int, with_gradients: bool, mlp: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor
) -> Tensor:
    if torch.compiler.is_compiling():  # a layer that tiles is not compiled
        return forward(x)
    count = _tile_count(x, tile_tokens, with_gradients)
    if count <= 1:
        return forward(x)
    flat_x = x.flatten(0, -2)  # [tokens, hidden size]
    tile_size = math.ceil(len(flat_x) / count)
    needs_gradient = x.requires_grad or any(weight.requires_grad for weight in mlp.parameters())
    if torch.is_grad_enabled() and needs_gradient:
        outputs = _checkpoint_tiles(mlp, forward, flat_x, tile_size)
    else:
        outputs = [forward(tile) for tile in flat_x.split(tile_size)]
    return torch.cat(outputs).unflatten(0, x.shape[:-1])


def _checkpoint_tiles(mlp: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, tile_size: int) -> list[Tensor]:
    """Each tile's output. Only `x` is saved, as a whole and before any tile is computed.

    The recomputation of a checkpointed layer ends with the last tensor that the layer has saved. If each tile saved its
    own input, all tiles but the last would be computed three times.
    """
    owners = weight_owners(mlp)
    dtype = pass_dtype()  # read now, as the weights are in their storage dtype again when a tile is recomputed
    # Autograd saves only if some input needs a gradient, which `x` may not.
    saved_x = _SaveInput.apply(x.detach(), torch.empty(0, requires_grad=True))

    def compute(tile: Tensor) -> Tensor:
        with weights_as(owners, dtype):
            return forward(tile)

    @cache  # a checkpoint hands out each tensor only once
    def saved_tiles() -> tuple[Tensor, ...]:
        [restored] = saved_x.grad_fn.saved_tensors
        return restored.split(tile_size)

    def pack(index: int, tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.numel() == 0:  # torch 2.11's `checkpoint` saves an empty tensor beside its inputs
            return tensor.detach
        return lambda: saved_tiles()[index]

    outputs = []
    for index, tile in enumerate(x.split(tile_size)):
        with saved_tensors_hooks(partial(pack, index), call):
            outputs.append(checkpoint(compute, tile, use_reentrant=False, preserve_rng_state=False))
    return outputs


class _SaveInput(torch.autograd.Function):
    """Saves a tensor through the active saved-tensor hooks. Its output leads nowhere, so it has no backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dummy_input: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.new_empty(0)
