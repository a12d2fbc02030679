"""Linear layers on oneDNN. torch multiplies with MKL, which has half of that rate on an AMD CPU with AVX-512."""

from __future__ import annotations

import logging
from functools import cache
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from sharding.errors import first_line

log = logging.getLogger("policy_zoo")

SMALLEST = 1 << 16  # weights of a layer, below which a call costs more than it saves
BLOCK = 2048  # rows of a weight's gradient. Their factor has to be transposed, which is fast only in the cache


def product(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ y.T + bias. `x` is copied unless it is contiguous, and `y` may be transposed."""
    return torch.ops.mkldnn._linear_pointwise(x, y, bias, "none", [], "")


def onednn_is_faster() -> bool:
    """By the kind of CPU. Timing the two would let a resumed run round differently."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512" and _is_amd()


@cache
def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


def multiply_with_onednn(root: Any) -> list[Any]:
    """For a model whose weights are always at hand. Returns the modules for which `del module.forward` undoes it."""
    layers = [x for x in root.modules() if is_plain(x) and "forward" not in vars(x) and x.weight.numel() >= SMALLEST]
    if not (layers and onednn_is_faster() and _passes_its_check()):
        return []
    for layer in layers:
        layer.forward = MethodType(_forward, layer)
    return layers


def is_plain(layer: nn.Module) -> bool:
    """Whether it computes just what a linear layer does."""
    return type(layer) is nn.Linear and getattr(layer.forward, "__func__", None) in (nn.Linear.forward, _forward)


def uses_onednn(layer: nn.Module) -> bool:
    """Whether this plain layer would multiply with oneDNN now."""
    return getattr(layer.forward, "__func__", None) is _forward and not torch.is_autocast_enabled("cpu")


def matmul(x: Tensor, y: Tensor, onednn: bool) -> Tensor:
    """x @ y.T"""
    return product(x, y) if onednn else x @ y.T


def add_weight_gradient(total: Tensor, gradient: Tensor, x: Tensor, onednn: bool) -> None:
    """total += gradient.T @ x, with no second matrix of that size."""
    if not onednn:
        total.addmm_(gradient.T, x)
        return
    for rows, columns in zip(total.split(BLOCK), gradient.split(BLOCK, dim=1), strict=True):
        rows.add_(product(columns.T, x.T))


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or not (x.dtype == layer.weight.dtype == torch.float32 and x.numel()):
        return nn.Linear.forward(layer, x)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias).view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(gradient, weight.T) if of_x else None,
            _weight_gradient(gradient, x) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    x = x.contiguous()
    if gradient.shape[1] <= BLOCK:
        return product(gradient.T, x.T)
    result = x.new_empty(gradient.shape[1], x.shape[1])
    for rows, columns in zip(result.split(BLOCK), gradient.split(BLOCK, dim=1), strict=True):
        rows.copy_(product(columns.T, x.T))
    return result


@torch.enable_grad()
def _passes_its_check() -> bool:
    """The operator is not among torch's public ones."""
    generator = torch.Generator().manual_seed(0)
    shapes = (9, 40), (BLOCK + 5, 40), (BLOCK + 5,)
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float32).requires_grad_() for shape in shapes]

    def results(linear: Any) -> list[Tensor]:
        output = linear(*inputs)
        return [output, *torch.autograd.grad(output.square().sum() / 100, inputs)]

    try:
        torch.testing.assert_close(results(_Linear.apply), results(nn.functional.linear), rtol=1e-4, atol=1e-4)
    except (AssertionError, AttributeError, RuntimeError) as error:
        log.info("Linear layers keep torch's own product, as oneDNN's failed its check: %s", first_line(error))
        return False
    return True
