"""The frozen models that an algorithm declares beside the reference, such as a teacher."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from algos.base.extra_models import FrozenModel
from rollout import DeferredLogits, LogProbPath, MicroBatch
from sharding import PreparedModel


@dataclass(frozen=True)
class LoadedFrozenModel:
    """The `model` that `declared` asks for, and the `path` that suits its architecture."""

    declared: FrozenModel
    model: PreparedModel
    path: LogProbPath

    @torch.no_grad()
    def logps(self, microbatch: MicroBatch, temperature: float) -> Tensor:
        """[completion tokens]."""
        return replace(microbatch, path=self.path).score(self.model, temperature, details=False).logps

    def logits(self, microbatch: MicroBatch) -> DeferredLogits:
        """Its logits, to be computed beside each chunk of the policy's."""
        return replace(microbatch, path=self.path).deferred_logits(self.model)
