"""Models inside a DeepSpeed engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from sharding.models.layers import separable_layers
from sharding.models.placement import Piece, Placement


class Engine(Placement):
    """ZeRO-1 and 2. In bf16 the model's own weights are rounded copies, and its values are those of `masters`."""

    root: Any

    def __init__(self, engine: Any, masters: dict[nn.Parameter, Piece]) -> None:
        super().__init__(engine)
        self._masters = masters  # this rank's float32 shard of each weight that has one

    def whole(self, weight: nn.Parameter) -> Tensor:
        if weight not in self._masters:
            return self._gather(weight)
        shape = getattr(weight, "ds_shape", weight.shape)
        start, values = self._masters[weight]
        whole = torch.zeros(shape.numel(), dtype=torch.float32, device=self.root.device)
        whole[start : start + len(values)] = values
        torch.distributed.all_reduce(whole.view(torch.int32))  # a sum of integers keeps every bit, even of -0.0
        return whole.view(shape)

    def whole_as(self, weight: nn.Parameter, dtype: torch.dtype) -> Tensor:
        return self._gather(weight) if dtype == weight.dtype else self.whole(weight).to(dtype)

    def local(self, weight: nn.Parameter) -> Tensor:
        return self._masters[weight].values if weight in self._masters else self._own_part(weight).values

    def start(self, weight: nn.Parameter) -> int:
        return self._masters[weight].start if weight in self._masters else self._own_part(weight).start

    def refresh(self) -> None:
        if self._masters:
            self.root.optimizer.update_lp_params()
        for weight in self._masters:
            if not weight.requires_grad:  # which the optimizer does not know
                weight.data.copy_(self.whole(weight))

    def close(self) -> None:
        self.root.destroy()

    def _gather(self, weight: nn.Parameter) -> Tensor:
        """The whole weight, as the model computes with it."""
        return weight.detach()

    def _own_part(self, weight: nn.Parameter) -> Piece:
        return Piece(0, weight.detach())


class Partitioned(Engine):
    """ZeRO-3, which fetches each module's weights in a hook, and the next ones ahead in the last pass's order."""

    split = True

    def __init__(self, engine: Any, masters: dict[nn.Parameter, Piece]) -> None:
        super().__init__(engine, masters)
        self._fetcher = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        # Every rank has to run the same hooks. But an activation runs once for each expert that a token chose, and
        # the inner modules of a head with LoRA once for each chunk.
        unhooked = [module for module in engine.module.modules() if not list(module.parameters())]
        if (head := engine.module.lm.get_output_embeddings()) is not None:
            for part in (part for child in head.children() for part in child.modules()):
                unhooked.append(part)
                for weight in part.parameters(recurse=False):
                    deepspeed.zero.register_external_parameter(head, weight)
        tables = {id(table) for module in unhooked for table in (module._forward_pre_hooks, module._forward_hooks)}
        for handles in (self._fetcher.forward_hooks, self._fetcher.backward_hooks):
            for handle in [handle for handle in handles if id(handle.hooks_dict_ref()) in tables]:
                handle.remove()
                handles.remove(handle)

    def refresh(self) -> None:
        self.release()
        for weight, master in self._masters.items():
            self._own_part(weight).values[: len(master.values)] = master.values

    def _gather(self, weight: nn.Parameter) -> Tensor:
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()

    def _own_part(self, weight: Any) -> Piece:
        return Piece(deepspeed.comm.get_rank() * weight.ds_tensor.numel(), weight.ds_tensor.detach())

    def release(self) -> None:
        """Without this, gathering after a pass that ended early fails with "Cannot partition a param in flight"."""
        self._fetcher.empty_partition_cache()

    @contextmanager
    def sampling(self, gather: bool) -> Iterator[None]:
        """Also in lockstep the unit is the layer, as prefill and decoding may call different modules inside it."""
        root = self.root.module
        layers = [] if gather else separable_layers(root.lm)
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        with ExitStack() as stack:
            stack.enter_context(self._unhooked())
            stack.enter_context(
                deepspeed.zero.GatheredParameters([weight for weight in root.parameters() if weight not in in_layers])
            )
            current = stack.enter_context(ExitStack())

            def fetch(layer: nn.Module, _: Any) -> None:
                current.close()
                current.enter_context(deepspeed.zero.GatheredParameters(list(layer.parameters())))

            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(fetch))
            yield

    @contextmanager
    def _unhooked(self) -> Iterator[None]:
        handles = [*self._fetcher.forward_hooks, *self._fetcher.backward_hooks, self._fetcher.fwd_pre_hook]
        tables = [(handle.hooks_dict_ref(), dict(handle.hooks_dict_ref())) for handle in handles]
        for handle in handles:
            del handle.hooks_dict_ref()[handle.id]
        try:
            yield
        finally:
            for table, hooks in tables:
                table.clear()
                table.update(hooks)
