"""The Sharder that shards nothing: one process, or data parallelism with a full model in each rank (DDP)."""

from __future__ import annotations

import torch
import torch.distributed as dist

from sharding.cpu.embedding_gradient import patch_embedding_gradient
from sharding.models.placement import Placement
from sharding.models.unsharded_model import UnshardedModel
from sharding.optimizer import all_gradients, apply_gradients
from sharding.options import BNB_OPTIMIZERS
from sharding.sharder import Sharder


class Replicated(Sharder):
    """Keeps a full model in each rank, and all-reduces the gradients once, in `step`.

    torch's DistributedDataParallel is not used because it reduces in a backward pass, which a rank may not have.
    """

    supports = frozenset({"load_in_4bit", BNB_OPTIMIZERS})
    lockstep = False
    interleaves_passes = True
    in_place = True
    takes_bf16_weights = True

    def place(self, model: UnshardedModel, trainable: bool) -> Placement:
        root = model.whole(self.ranks.device)
        if trainable:
            self.optimizer = self.make_optimizer(root)
            self.optimizer.zero_grad()
            if self.options.fast_kernels and self.ranks.device.type == "cpu" and not self.bf16:
                self._model_patches.add(patch_embedding_gradient(root.lm))
        return Placement(root)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        gradients = all_gradients(self.optimizer)
        if self.ranks.size > 1:
            reductions = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
            for reduction in reductions:
                reduction.wait()
        norm = torch.nn.utils.get_total_norm(gradients)
        return apply_gradients(self.optimizer, gradients, norm, self.options.max_grad_norm, learning_rate)
