"""The Sharder for one process: nothing is sharded."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from sharding.base import Options, Sharder
from sharding.errors import UserError
from sharding.loading import load_trainable
from sharding.model import Model
from sharding.optimizer import make_optimizer
from sharding.recompute import checkpoint_layers
from sharding.saving import save_model

T = TypeVar("T")
R = TypeVar("R")
log = logging.getLogger("policy_zoo")


class SingleProcess(Sharder):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        cuda = torch.cuda.is_available() and not options.use_cpu
        has_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        if options.bf16 and cuda and not has_bf16:
            raise UserError("This GPU has no bf16. Drop --bf16.")
        self.device = torch.device("cuda" if cuda else "cpu")
        self.bf16 = has_bf16 if options.bf16 is None else options.bf16
        self.recompute = cuda if options.gradient_checkpointing is None else options.gradient_checkpointing
        self.checkpointed: list[Any] = []

    def load_policy(self, source: Any) -> None:
        module, fresh_adapter = load_trainable(source, self.options.lora, self.options.seed)
        self.policy = Model(module.to(self.device), self.device, self.bf16, fresh_adapter)
        if self.recompute:
            self.checkpointed = checkpoint_layers(self.policy.lm)
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]
        self.optimizer = make_optimizer(self.weights, self.options)
        self.zero_grad()
        log.info(
            "Sharding: none. Training %s weights on %s in %s, with gradient checkpointing %s.",
            f"{sum(weight.numel() for weight in self.weights):,}",
            self.device,
            "bf16" if self.bf16 else "float32",
            "on" if self.recompute else "off",
        )

    def frozen(self, module: Any) -> Model:
        return Model(module.to(self.device).eval().requires_grad_(False), self.device, self.bf16)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        # torch's optimizers pass over a weight with no gradient. Its momentum and decay must not depend on which
        # samples were skipped.
        for weight in self.weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None])
        if math.isfinite(norm):
            if self.options.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self.weights, self.options.max_grad_norm, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
        self.zero_grad()
        return float(norm)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def save(self, folder: Path, dtype: str) -> None:
        save_model(self.policy, folder, dtype)

    def spread(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        return work(items)

    def close(self) -> None:
        while self.checkpointed:
            del self.checkpointed.pop().forward
