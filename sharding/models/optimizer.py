"""The optimizer, the same in every layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from sharding.options import Options

MOMENTS = ("exp_avg", "exp_avg_sq")


def make_optimizer(weights: Sequence[torch.nn.Parameter], options: Options) -> torch.optim.Optimizer:
    """Its learning rate is set at each step. Biases and norms' scales do not decay."""
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if options.optim == "sgd":
        return torch.optim.SGD(groups)
    betas = (options.adam_beta1, options.adam_beta2)
    return torch.optim.AdamW(groups, betas=betas, eps=options.adam_epsilon, fused=True)


def adam_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """As before the first step, if AdamW has not made it yet."""
    if not (state := optimizer.state[weight]):
        state.update({name: torch.zeros_like(weight) for name in MOMENTS}, step=torch.zeros((), device=weight.device))
    return state


def gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """With zeros for a weight that has none: its momentum and decay must not depend on which samples were skipped."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return [weight.grad for weight in weights]


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def apply_gradients(
    optimizer: Any, parts: list[torch.Tensor], norm: torch.Tensor, max_norm: float, learning_rate: float
) -> float:
    """Clip, apply and clear the gradient, and return its norm. `parts` are this rank's, and `norm` is of the whole.

    Fused AdamW clips, and skips a gradient that is not finite, on the device. So the norm is read only afterwards.
    """
    set_learning_rate(optimizer, learning_rate)
    excess = ((norm + 1e-6) / max_norm).clamp(min=1) if max_norm else None  # what the gradient is divided by
    if optimizer.defaults.get("fused"):
        optimizer.grad_scale = excess
        optimizer.found_inf = (~norm.isfinite()).float()
        optimizer.step()
    elif norm.isfinite():
        if excess is not None:
            torch._foreach_div_(parts, excess)
        optimizer.step()
    optimizer.zero_grad()
    return float(norm)
