"""The optimizer, the same in every layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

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
    optimizer: torch.optim.Optimizer, parts: list[torch.Tensor], norm: float, max_norm: float, learning_rate: float
) -> None:
    """`parts` are this rank's parts of the gradients, and `norm` is that of the whole."""
    if math.isfinite(norm):
        if max_norm and (scale := max_norm / (norm + 1e-6)) < 1:
            torch._foreach_mul_(parts, scale)
        set_learning_rate(optimizer, learning_rate)
        optimizer.step()
    optimizer.zero_grad()
