"""All models that a micro-batch passes through: their forward passes, and the backward pass of those that train."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from algos.base.algorithm import Algorithm
from algos.trainer.critic_model import TrainedCritic
from algos.trainer.frozen_models import LoadedFrozenModel
from algos.trainer.model_outputs import ModelOutputs
from rollout import LogitsRequest, MicroBatch, TokenScores
from sharding import Sharder


class ForwardPass(NamedTuple):
    """One micro-batch's `outputs`, the policy's `scores` among them, and the `critic_values` with their own graph."""

    outputs: ModelOutputs
    scores: TokenScores
    critic_values: Tensor | None


@dataclass(frozen=True, kw_only=True)
class ModelSet:
    """The policy and an algorithm's `extra_models`. The reference is not here, as its log-probs are kept and reused.

    Attributes:
        algorithm: It says which outputs are needed.
        sharder: It holds the policy.
        frozen: The further frozen models.
        critic: None if the algorithm declares none.
    """

    algorithm: Algorithm
    sharder: Sharder
    frozen: Sequence[LoadedFrozenModel] = field(default_factory=list)
    critic: TrainedCritic | None = None

    def forward(self, microbatch: MicroBatch, router_loss: bool = False) -> ForwardPass:
        """Run every model on `microbatch`. With `router_loss`, the policy's scores have its load-balancing loss."""
        algorithm = self.algorithm
        frozen_logps = {}
        frozen_logits = {}
        for frozen in self.frozen:
            with self.sharder.ranks.clock.phase("reference"):
                if frozen.declared.gives_logits:
                    frozen_logits[frozen.declared.name] = frozen.logits(microbatch)
                else:
                    frozen_logps[frozen.declared.name] = frozen.logps(microbatch, algorithm.temperature)

        request = None
        if algorithm.needs_logits or algorithm.needs_entropy_gradient:
            request = LogitsRequest(
                entropy_gradient=algorithm.needs_entropy_gradient,
                reduce=algorithm.reduce_logits if algorithm.needs_logits else None,
                frozen=frozen_logits,
            )
        scores = microbatch.score(self.sharder.policy, algorithm.temperature, router_loss, request=request)

        logps = scores.logps
        optional = {"entropy": scores.entropy}
        if algorithm.scalar_head:
            logps = torch.zeros_like(scores.logps)
            optional = {"values": scores.logps}
        critic_values = self.critic.values(microbatch) if self.critic else None
        if critic_values is not None:
            # Each Sharder has to run its own model's backward pass, so the loss's graph ends at this copy.
            optional["values"] = critic_values.detach().requires_grad_(critic_values.requires_grad)
        outputs = ModelOutputs(
            logps=logps, optional=optional, frozen_logps=frozen_logps, from_logits=scores.from_logits
        )
        return ForwardPass(outputs, scores, critic_values)

    def backward(self, forward_pass: ForwardPass, loss: Tensor) -> None:
        """Give each trained model the gradient of `loss`, which was computed from `forward_pass`."""
        # A loss that is not finite can have a finite gradient, which the Sharder would apply.
        nan_if_bad = torch.where(loss.isfinite(), 0.0, math.nan)
        if self.critic and forward_pass.critic_values is not None:
            values = forward_pass.outputs.optional["values"]
            [gradient] = torch.autograd.grad(loss + 0 * values.sum(), values, retain_graph=True)
            self.critic.sharder.backward((forward_pass.critic_values * (gradient + nan_if_bad)).sum())
        self.sharder.backward(loss + forward_pass.scores.logps.sum() * nan_if_bad)
