"""Models inside a DeepSpeed engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed
from torch import Tensor, nn

from sharding.models.layers import separable_layers
from sharding.models.placement import Placement


class Engine(Placement):
    root: Any

    def close(self) -> None:
        self.root.destroy()


class Partitioned(Engine):
    """ZeRO-3, which fetches each module's weights in a hook, and the next ones ahead in the last pass's order."""

    split = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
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

    def whole(self, weight: nn.Parameter) -> Tensor:
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()

    def local(self, weight: Any) -> Tensor:
        return weight.ds_tensor.detach()

    def start(self, weight: Any) -> int:
        return deepspeed.comm.get_rank() * weight.ds_tensor.numel()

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
