"""Linear layers on oneDNN. torch's matmul uses MKL, which is half as fast on an AMD CPU with AVX-512."""

from __future__ import annotations

import logging
from functools import cache
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sharding.errors import first_line
from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward

log = logging.getLogger("policy_zoo")

SMALLEST = 1 << 16  # the fewest weights in a patched layer; below this, a call to oneDNN costs more than it saves
# The rows of a weight's gradient that are computed at a time.
# Their columns of the output's gradient have to be transposed, which is fast only while they fit in the CPU's cache.
BLOCK = 2048


def onednn_matmul(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ y.T + bias` with oneDNN. `x` is copied unless it is contiguous, and `y` may be a transposed view."""
    return torch.ops.mkldnn._linear_pointwise(x, y, bias, "none", [], "")


def onednn_is_faster() -> bool:
    """Whether oneDNN's float32 matmul beats torch's on this CPU.

    This goes by the kind of CPU. Timing the two could choose differently on a resume, which would change the rounding.
    """
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()


@cache
def _is_amd() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()


def patch_onednn_linear(root: Any) -> list[ForwardPatch]:
    """Patch the large linear layers under `root` to use oneDNN, if that is faster here, and return the patches.

    The model's weights have to be unsharded.
    """
    plain_layers = [module for module in root.modules() if is_plain_linear(module) and not is_patched(module)]
    layers = [layer for layer in plain_layers if layer.weight.numel() >= SMALLEST]
    if not (layers and onednn_is_faster() and _matches_torch()):
        return []
    return [patched_forward(layer, MethodType(_onednn_forward, layer)) for layer in layers]


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether `layer` computes just what `nn.Linear` does, with or without the oneDNN patch."""
    return type(layer) is nn.Linear and _forward_function(layer) in (nn.Linear.forward, _onednn_forward)


def uses_onednn(layer: nn.Module) -> bool:
    """Whether the plain linear `layer` would use oneDNN if it were called now."""
    return _forward_function(layer) is _onednn_forward and not torch.is_autocast_enabled("cpu")


def _forward_function(layer: nn.Module) -> Any:
    """The function behind `layer.forward`, or None if that is not a bound method."""
    return getattr(layer.forward, "__func__", None)


def matmul(x: Tensor, y: Tensor, onednn: bool) -> Tensor:
    """Compute `x @ y.T`, with oneDNN if `onednn`."""
    return onednn_matmul(x, y) if onednn else x @ y.T


def add_weight_gradient(total: Tensor, gradient: Tensor, x: Tensor, onednn: bool) -> None:
    """Compute `total += gradient.T @ x` without allocating a second matrix as large as `total`.

    Args:
        total: The gradient of a linear layer's weight so far, (out_features, in_features).
        gradient: The gradient of the layer's output, (tokens, out_features).
        x: The layer's input, (tokens, in_features).
        onednn: Whether to use oneDNN.
    """
    if not onednn:
        total.addmm_(gradient.T, x)
        return
    for rows, columns in zip(total.split(BLOCK), gradient.split(BLOCK, dim=1), strict=True):
        rows.add_(onednn_matmul(columns.T, x.T))


def _onednn_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    is_float32 = x.dtype == layer.weight.dtype == torch.float32
    if torch.is_autocast_enabled("cpu") or not is_float32 or x.numel() == 0:
        return nn.Linear.forward(layer, x)
    flat_x = x.reshape(-1, x.shape[-1])  # (tokens, in_features)
    output = _OneDnnLinear.apply(flat_x, layer.weight, layer.bias)  # (tokens, out_features)
    return output.view(*x.shape[:-1], -1)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_matmul(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        x_gradient = onednn_matmul(gradient, weight.T) if x_needs_grad else None
        weight_gradient = _weight_gradient(gradient, x) if weight_needs_grad else None
        bias_gradient = gradient.sum(0) if bias_needs_grad else None
        return x_gradient, weight_gradient, bias_gradient


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """Compute `gradient.T @ x`, `BLOCK` rows at a time."""
    x = x.contiguous()
    out_features = gradient.shape[1]
    if out_features <= BLOCK:
        return onednn_matmul(gradient.T, x.T)
    result = x.new_empty(out_features, x.shape[1])  # (out_features, in_features)
    for rows, columns in zip(result.split(BLOCK), gradient.split(BLOCK, dim=1), strict=True):
        rows.copy_(onednn_matmul(columns.T, x.T))
    return result


@torch.enable_grad()
def _matches_torch() -> bool:
    """Whether the oneDNN layer gives torch's output and gradients. Its operator is private, so it may change."""
    generator = torch.Generator().manual_seed(0)

    def random_input(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).requires_grad_()

    out_features = BLOCK + 5  # more than one block
    x = random_input(9, 40)
    weight = random_input(out_features, 40)
    bias = random_input(out_features)

    def output_and_gradients(linear: Any) -> list[Tensor]:
        output = linear(x, weight, bias)
        loss = output.square().sum() / 100
        return [output, *torch.autograd.grad(loss, [x, weight, bias])]

    try:
        found = output_and_gradients(_OneDnnLinear.apply)
        expected = output_and_gradients(nn.functional.linear)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    except (AssertionError, AttributeError, RuntimeError) as error:
        log.info("Linear layers keep torch's own matmul, as oneDNN's failed its check: %s", first_line(error))
        return False
    return True
