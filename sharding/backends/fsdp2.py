"""torch's `fully_shard`, layer by layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from sharding.base import Sharder
from sharding.errors import UserError
from sharding.launch.ranks import Ranks
from sharding.models.optimizer import apply_gradients, gradients
from sharding.models.placement import Placement
from sharding.models.unplaced import Unplaced
from sharding.options import Options


class _Units(Placement):
    split = True

    def __init__(self, units: list[Any], device: torch.device, reshard: bool) -> None:
        super().__init__(units[-1])
        self._units = units  # the root is last
        self._device = device
        self._reshard = reshard
        with torch.no_grad():
            self.root(lambda _: None)  # its first pass fixes which weights are trained, so none may be switched off
        self.release()

    def whole(self, weight: Any) -> Tensor:
        return weight.detach().to(self._device).full_tensor()

    def whole_as(self, weight: Any, dtype: torch.dtype) -> Tensor:
        if dtype.itemsize < weight.dtype.itemsize:  # gather in the narrower of the two
            weight = weight.detach().to(dtype)
        return self.whole(weight).to(dtype)

    def local(self, weight: Any) -> Tensor:
        return weight.detach().to_local()

    def start(self, weight: Any) -> int:
        mesh = weight.device_mesh
        rows = mesh.get_local_rank("shard") * math.ceil(len(weight) / mesh.size(mesh.ndim - 1))
        return rows * math.prod(weight.shape[1:])

    def release(self) -> None:
        if hasattr(self._units[-1], "reset_iter_state"):  # not in torch 2.11. It also clears a list of all passes
            self._units[-1].reset_iter_state()
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def sampling(self, gather: bool) -> Iterator[None]:
        self._units[-1].set_reshard_after_forward(not gather)
        try:
            for unit in self._units if gather else ():
                unit.unshard()
            yield
        finally:
            self._units[-1].set_reshard_after_forward(self._reshard)
            self.release()


class FSDP2(Sharder):
    """In bf16 a shard stays float32, and is cast before it is gathered. Gradients are reduced in float32."""

    supports = frozenset({"cpu_offload", "shard_group_size", "reshard_after_forward"})
    splits = ("optimizer", "gradients", "weights")
    takes_bf16_weights = True

    def __init__(self, options: Options, ranks: Ranks) -> None:
        super().__init__(options, ranks)
        size = options.shard_group_size or ranks.size
        if ranks.size % size:
            sizes = ", ".join(str(n) for n in range(1, ranks.size + 1) if ranks.size % n == 0)
            raise UserError(f"--shard_group_size {size} does not divide the {ranks.size} rank(s). Give one of {sizes}.")
        ranks.join()
        self.replicas = ranks.size // size
        shape = {"replicate": self.replicas, "shard": size} if self.replicas > 1 else {"shard": size}
        self.mesh = init_device_mesh(ranks.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        for group in self.mesh.get_all_groups():
            ranks.apply_timeout(group)

    def place(self, model: Unplaced, trainable: bool) -> Placement:
        device = self.ranks.device
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if self.options.cpu_offload else OffloadPolicy()
        reshard = not trainable or self.options.reshard_after_forward is not False
        precision = MixedPrecisionPolicy()
        if self.bf16:  # a layer's inputs are bf16 already, but for those that a model wants in float32
            precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        units = [
            fully_shard(
                unit, mesh=self.mesh, reshard_after_forward=reshard, offload_policy=offload, mp_policy=precision
            )
            for unit in model.units(device)
        ]
        if trainable:
            self.optimizer = self.make_optimizer(model.root)
        return _Units(units, device, reshard)

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.size).backward()  # FSDP2 takes the ranks' mean

    def step(self, learning_rate: float) -> float:
        sharded: list[Any] = gradients(self.optimizer)
        parts = [gradient.to_local() for gradient in sharded]
        own_norm = torch.nn.utils.get_total_norm(parts)
        squares = own_norm.to(self.ranks.device, torch.float64).square()
        torch.distributed.all_reduce(squares)
        norm = (squares / self.replicas).sqrt().to(own_norm)
        return apply_gradients(self.optimizer, parts, norm, self.options.max_grad_norm, learning_rate)
