"""FSDP2: torch's `fully_shard`, applied layer by layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from sharding.distributed.ranks import Ranks
from sharding.models.placement import Placement
from sharding.models.unsharded_model import UnshardedModel
from sharding.optimizer import all_gradients, apply_gradients
from sharding.options import SharderOptions
from sharding.sharder import Sharder


class _FSDP2Placement(Placement):
    """A model whose weights are DTensors, sharded along their first dimension."""

    split = True
    root: Any

    def __init__(self, units: list[Any], device: torch.device, reshard_after_forward: bool) -> None:
        super().__init__(root=units[-1])
        self._units = units  # the layers, and then the root
        self._device = device
        self._reshard_after_forward = reshard_after_forward
        # FSDP2 records in its first forward pass which weights are trained. Make that pass now, as a later one may
        # have the adapter switched off.
        with torch.no_grad():
            self.root(lambda _: None)
        self.release()

    def whole(self, weight: Any) -> Tensor:
        return weight.detach().to(self._device).full_tensor()

    def whole_as(self, weight: Any, dtype: torch.dtype) -> Tensor:
        if dtype.itemsize < weight.dtype.itemsize:  # gather in the narrower of the two dtypes
            weight = weight.detach().to(dtype)
        return self.whole(weight).to(dtype)

    def local(self, weight: Any) -> Tensor:
        return weight.detach().to_local()

    def start(self, weight: Any) -> int:
        mesh = weight.device_mesh
        shard_count = mesh.size(mesh.ndim - 1)  # "shard" is the mesh's last dimension
        rows_per_shard = math.ceil(len(weight) / shard_count)
        first_row = mesh.get_local_rank("shard") * rows_per_shard
        return first_row * math.prod(weight.shape[1:])

    def release(self) -> None:
        if hasattr(self.root, "reset_iter_state"):  # torch 2.11 lacks it
            self.root.reset_iter_state()  # this also clears a list that grows with every forward pass
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def sampling(self, gather: bool) -> Iterator[None]:
        self.root.set_reshard_after_forward(not gather)
        try:
            if gather:
                for unit in self._units:
                    unit.unshard()
            yield
        finally:
            self.root.set_reshard_after_forward(self._reshard_after_forward)
            self.release()


class FSDP2(Sharder):
    """Shards the weights, the gradients and the optimizer's state with `fully_shard`.

    With `--bf16`, a trained shard stays float32 and is cast before it is gathered. Gradients are reduced in float32.
    """

    supports = frozenset({"load_in_4bit", "cpu_offload", "shard_group_size", "reshard_after_forward"})
    splits = ("optimizer", "gradients", "weights")
    interleaves_passes = True
    takes_bf16_weights = True
    packs_4bit = True

    def __init__(self, options: SharderOptions, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        group_size = options.shard_group_size or ranks.size
        ranks.join()
        self.replicas = ranks.size // group_size
        mesh_sizes = {"shard": group_size}
        if self.replicas > 1:  # hybrid sharding
            mesh_sizes = {"replicate": self.replicas, "shard": group_size}
        self.mesh = init_device_mesh(ranks.device.type, tuple(mesh_sizes.values()), mesh_dim_names=tuple(mesh_sizes))
        for group in self.mesh.get_all_groups():
            ranks.apply_timeout(group)

    def place(self, model: UnshardedModel, trainable: bool) -> Placement:
        device = self.ranks.device
        offload = OffloadPolicy()
        if self.options.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        precision = MixedPrecisionPolicy()
        if self.bf16:
            # A layer's inputs are not cast: they are bf16 already, except those that the model wants in float32.
            precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        reshard = not trainable or self.options.reshard_after_forward is not False

        units = []
        for unit in model.units(device):
            fully_shard(
                unit, mesh=self.mesh, reshard_after_forward=reshard, offload_policy=offload, mp_policy=precision
            )
            units.append(unit)
        if trainable:
            self.optimizer = self.make_optimizer(model.root)
        return _FSDP2Placement(units, device, reshard)

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.size).backward()  # FSDP2 averages over the ranks, and we want the sum

    def step(self, learning_rate: float) -> float:
        sharded_gradients: list[Any] = all_gradients(self.optimizer)
        local_gradients = [gradient.to_local() for gradient in sharded_gradients]
        local_norm = torch.nn.utils.get_total_norm(local_gradients)
        squared_norm = local_norm.to(self.ranks.device, torch.float64).square()
        torch.distributed.all_reduce(squared_norm)
        norm = (squared_norm / self.replicas).sqrt().to(local_norm)  # every replica has added the same gradient
        return apply_gradients(self.optimizer, local_gradients, norm, self.options.max_grad_norm, learning_rate)
