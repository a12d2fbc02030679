"""The optimizer, the same in every layout."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from sharding.base import Options


def make_optimizer(weights: Sequence[torch.nn.Parameter], options: Options) -> torch.optim.Optimizer:
    """Its learning rate is set at each step. Biases and norms' scales do not decay."""
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if options.optim == "sgd":
        return torch.optim.SGD(groups)
    return torch.optim.AdamW(groups, betas=options.adam_betas, eps=options.adam_epsilon, fused=True)
