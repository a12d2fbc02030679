"""A Sharder from outside the library: a whole model in each rank, and an optimizer whose state is split.

torchrun --nproc-per-node 2 -m sharding.conformance examples.sharder:SplitOptimizer
torchrun --nproc-per-node 2 -m algos.dpo --sharding examples.sharder:SplitOptimizer ...
"""

import math

import torch
import torch.distributed as dist

from sharding import Placement, Sharder


class SplitOptimizer(Sharder):
    lockstep = False  # no pass involves another rank

    def place(self, model, trainable: bool) -> Placement:
        root = model.whole(self.ranks.device)
        if trainable:
            self.ranks.join()
            self.weights = [weight for weight in root.parameters() if weight.requires_grad]
            own = set(self.weights[self.ranks.rank :: self.ranks.size])
            self.optimizer = self.make_optimizer(root)
            for group in self.optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if weight in own]
        return Placement(root)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(weight.grad)
        norm = float(torch.nn.utils.clip_grad_norm_(self.weights, self.options.max_grad_norm or math.inf))
        if math.isfinite(norm):
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
        for index, weight in enumerate(self.weights):
            weight.grad = None
            dist.broadcast(weight.data, index % self.ranks.size)
        return norm
