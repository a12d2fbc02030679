"""A Sharder on HyperParallel's `fully_shard`, which shards the weights, the gradients and the optimizer's state.

torchrun --nproc-per-node 2 -m sharding.conformance examples.hyper_parallel_sharder:HyperParallel
torchrun --nproc-per-node 2 -m algos.dpo --sharding examples.hyper_parallel_sharder:HyperParallel ...

It needs github.com/mindspore-ai/hyper-parallel on the Python path, and was tested at commit fdd0a80.
"""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharding import Placement, Ranks, Sharder, SharderOptions, UnshardedModel, UserError

os.environ.setdefault("HYPER_PARALLEL_PLATFORM", "torch")  # its import would choose MindSpore if that is installed

from hyper_parallel import DTensor, SkipDTensorDispatch, init_device_mesh
from hyper_parallel.core.fully_shard.api import fully_shard
from hyper_parallel.platform.torch.fully_shard.utils import MixedPrecisionPolicy

log = logging.getLogger("policy_zoo")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or all of a plain tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextmanager
def uneven_weights_hidden(unit: nn.Module, shard_count: int) -> Iterator[None]:
    """Take the weights out of `unit` whose rows do not divide into equal shards, so that they stay replicated.

    `fully_shard` raises on such a weight, and does not read its own `ignored_params` or `shard_placement_fn`.
    """
    hidden = [
        (module, name, weight)
        for module in unit.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if weight.ndim == 0 or weight.shape[0] % shard_count
    ]
    for module, name, _ in hidden:
        setattr(module, name, None)
    try:
        yield
    finally:
        for module, name, weight in hidden:
            setattr(module, name, weight)


def allow_regathering(unit: nn.Module) -> None:
    """Let the backward pass gather a unit's weights again. Autograd would take that for a change to saved tensors."""
    unit.unshard()  # the first gather makes the buffers that the weights are views of
    for weight in unit.hsdp_scheduler.hsdp_state.hsdp_params:
        # `.data` is the same memory with a version counter of its own.
        weight.all_gather_outputs = [buffer.data for buffer in weight.all_gather_outputs]
    unit.reshard()


class HyperParallelPlacement(Placement):
    """A model whose weights are DTensors, sharded by rows. A weight that is a plain tensor is replicated."""

    split = True

    def __init__(self, units: list[nn.Module], ranks: Ranks) -> None:
        super().__init__(root=units[-1])
        self.units = units  # the layers, and then the root
        self.ranks = ranks

    def whole(self, weight: nn.Parameter) -> Tensor:
        if not isinstance(weight, DTensor):
            return weight.detach()
        return self.ranks.concatenate(self.local(weight).flatten()).view(weight.shape)

    def local(self, weight: nn.Parameter) -> Tensor:
        return local_part(weight).detach()

    def start(self, weight: nn.Parameter) -> int:
        return self.ranks.rank * self.local(weight).numel() if isinstance(weight, DTensor) else 0

    def release(self) -> None:
        for unit in self.units:
            unit.reshard()

    @contextmanager
    def sampling(self, gather: bool) -> Iterator[None]:
        self.root.set_reshard_after_forward(not gather)
        try:
            if gather:
                for unit in self.units:
                    unit.unshard()
            yield
        finally:
            self.root.set_reshard_after_forward(True)
            self.release()


class HyperParallel(Sharder):
    """Shards the policy and every frozen model over all ranks, a layer at a time."""

    splits = ("optimizer", "gradients", "weights")
    interleaves_passes = True
    takes_bf16_weights = True

    def __init__(self, options: SharderOptions, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        if ranks.size == 1:
            raise UserError(
                "HyperParallel gives the weights no gradients on one rank. Start two or more, or drop --sharding."
            )
        ranks.join()
        self.mesh = init_device_mesh(ranks.device.type, (ranks.size,), mesh_dim_names=("shard",))
        ranks.apply_timeout(self.mesh.get_group("shard"))

    def place(self, model: UnshardedModel, trainable: bool) -> Placement:
        device = self.ranks.device
        precision = MixedPrecisionPolicy()
        if self.bf16:
            precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)

        units = []
        for unit in model.units(device):
            with uneven_weights_hidden(unit, self.ranks.size):
                fully_shard(unit, mesh=self.mesh, reshard_after_forward=True, mp_policy=precision, device=device)
            unit.set_reduce_op_type("sum")  # the step's loss is a sum over the ranks
            allow_regathering(unit)
            units.append(unit)

        replicated = [name for name, weight in model.module.named_parameters() if not isinstance(weight, DTensor)]
        if replicated:
            message = "%d weight(s), such as %s, stay replicated: their rows do not divide by the %d ranks."
            log.info(message, len(replicated), replicated[0], self.ranks.size)
        if trainable:
            self.weights = [weight for weight in model.root.parameters() if weight.requires_grad]
            self.optimizer = self.make_optimizer(model.root)
        return HyperParallelPlacement(units, self.ranks)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        squared_norm = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        for weight in self.weights:
            if weight.grad is None:  # the optimizer would skip its momentum and its decay
                weight.grad = torch.zeros_like(local_part(weight))
            if not isinstance(weight, DTensor):
                dist.all_reduce(weight.grad)
            if isinstance(weight, DTensor) or self.ranks.rank == 0:  # a replicated weight counts once
                squared_norm += local_part(weight.grad).norm().double().square()
        dist.all_reduce(squared_norm)
        norm = float(squared_norm.sqrt())

        if math.isfinite(norm):
            max_norm = self.options.max_grad_norm
            if max_norm and norm > max_norm:
                for weight in self.weights:
                    local_part(weight.grad).mul_(max_norm / (norm + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            with SkipDTensorDispatch():  # each rank updates its own shards
                self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
