"""The optimizer and its step, which are the same in every layout."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from sharding.options import SharderOptions

MOMENTS = ("exp_avg", "exp_avg_sq")  # the keys of AdamW's state


def make_optimizer(
    weights: Sequence[torch.nn.Parameter],
    options: SharderOptions,
    embeddings: Collection[torch.Tensor] = (),
    can_page: bool = False,
) -> torch.optim.Optimizer:
    """Build AdamW or SGD, with no weight decay on biases and norm scales. The learning rate is set at each step.

    Args:
        weights: The weights to train.
        options: The optimizer's flags.
        embeddings: Those of `weights` whose moments are never quantized.
        can_page: Whether the weights are unsharded on a GPU. Without that, a paged optimizer is the one without pages.
    """
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if options.optim == "sgd":
        return torch.optim.SGD(groups)
    betas = (options.adam_beta1, options.adam_beta2)
    is_paged = options.asks_for_paging and can_page
    if options.has_8bit_moments or is_paged:
        from sharding.bnb_optimizer import BitsAndBytesAdamW  # bitsandbytes is optional

        bits = 8 if options.has_8bit_moments else 32
        return BitsAndBytesAdamW(
            groups, embeddings, betas=betas, eps=options.adam_epsilon, optim_bits=bits, is_paged=is_paged
        )
    return torch.optim.AdamW(groups, betas=betas, eps=options.adam_epsilon, fused=True)


def optimized_weights(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The weights in all of the optimizer's parameter groups."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def adam_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """AdamW's state for `weight`. AdamW creates it only in its first step, so before that it is created here."""
    state = optimizer.state[weight]
    if not state:
        for name in MOMENTS:
            state[name] = torch.zeros_like(weight)
        state["step"] = torch.zeros((), device=weight.device)
    return state


def all_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The gradient of every optimized weight. A weight that has none is given zeros.

    The optimizer would skip such a weight, and its momentum and decay must not depend on which samples were skipped.
    """
    weights = optimized_weights(optimizer)
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return [weight.grad for weight in weights]


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Set the learning rate of every parameter group."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def apply_gradients(
    optimizer: Any, local_gradients: list[torch.Tensor], norm: torch.Tensor, max_norm: float, learning_rate: float
) -> float:
    """Clip, apply and clear the gradient, and return its norm.

    Fused AdamW clips on the device, and skips a gradient that is not finite there too. So the host waits for the norm
    only after the step is queued.

    Args:
        optimizer: The optimizer to step.
        local_gradients: This rank's shards of the gradients.
        norm: The norm of the full gradient, over all ranks.
        max_norm: The norm to clip to, or 0 for no clipping.
        learning_rate: This step's learning rate.
    """
    set_learning_rate(optimizer, learning_rate)
    clip_divisor = None
    if max_norm:
        clip_divisor = ((norm + 1e-6) / max_norm).clamp(min=1)
    if optimizer.defaults.get("fused"):
        optimizer.grad_scale = clip_divisor
        optimizer.found_inf = (~norm.isfinite()).float()
        optimizer.step()
    elif norm.isfinite():
        if clip_divisor is not None:
            torch._foreach_div_(local_gradients, clip_divisor)
        optimizer.step()
    optimizer.zero_grad()
    return float(norm)
