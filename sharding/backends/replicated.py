"""The Sharder that shards nothing: one process, or a whole model in each rank."""

from __future__ import annotations

import torch
import torch.distributed as dist

from sharding.base import Sharder
from sharding.models.lookup import add_rows_in_place
from sharding.models.optimizer import apply_gradients, gradients
from sharding.models.placement import Placement
from sharding.models.unplaced import Unplaced


class Replicated(Sharder):
    """Gradients are summed once, at the step. torch's wrapper does it in a backward pass, which a rank may not have."""

    supports = frozenset({"load_in_4bit"})
    lockstep = False
    in_place = True
    takes_bf16_weights = True

    def place(self, model: Unplaced, trainable: bool) -> Placement:
        root = model.whole(self.ranks.device)
        if trainable:
            self.optimizer = self.make_optimizer(root)
            self.optimizer.zero_grad()
            if self.options.fast_kernels and self.ranks.device.type == "cpu" and not self.bf16:
                self._patched += add_rows_in_place(root.lm)
        return Placement(root)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        parts = gradients(self.optimizer)
        if self.ranks.size > 1:
            for sending in [dist.all_reduce(part, async_op=True) for part in parts]:
                sending.wait()
        norm = torch.nn.utils.get_total_norm(parts)
        return apply_gradients(self.optimizer, parts, norm, self.options.max_grad_norm, learning_rate)
