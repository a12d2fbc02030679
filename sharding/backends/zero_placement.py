"""The Placements of models inside a DeepSpeed engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from sharding.models.layers import dense_mlps, separable_layers
from sharding.models.placement import Piece, Placement


class ZeroPlacement(Placement):
    """The policy under ZeRO-1 or ZeRO-2.

    Args:
        engine: The DeepSpeed engine, which becomes `root`.
        masters: This rank's float32 shard of each weight that the engine holds in bf16. The model's own weights are
            then rounded copies, so reads and writes go to these shards.
    """

    root: Any

    def __init__(self, engine: Any, masters: dict[nn.Parameter, Piece]) -> None:
        super().__init__(engine)
        self._masters = masters

    def whole(self, weight: nn.Parameter) -> Tensor:
        if weight not in self._masters:
            return self._gather(weight)
        shape = getattr(weight, "ds_shape", weight.shape)
        start, values = self._masters[weight]
        # Each rank fills in its shard, and the sum over the ranks is the full weight.
        full = torch.zeros(shape.numel(), dtype=torch.float32, device=self.root.device)
        full[start : start + len(values)] = values
        torch.distributed.all_reduce(full.view(torch.int32))  # a sum of integers keeps every bit, even of -0.0
        return full.view(shape)

    def whole_as(self, weight: nn.Parameter, dtype: torch.dtype) -> Tensor:
        if dtype == weight.dtype:
            return self._gather(weight)
        return self.whole(weight).to(dtype)

    def local(self, weight: nn.Parameter) -> Tensor:
        return self._exact_shard(weight).values

    def start(self, weight: nn.Parameter) -> int:
        return self._exact_shard(weight).start

    def refresh(self) -> None:
        if self._masters:
            self.root.optimizer.update_lp_params()  # copies the master weights to the low-precision ones
        for weight in self._masters:
            if not weight.requires_grad:  # the optimizer does not know frozen weights
                weight.data.copy_(self.whole(weight))

    def close(self) -> None:
        self.root.destroy()

    def _exact_shard(self, weight: nn.Parameter) -> Piece:
        """This rank's shard of the master weight if there is one, and otherwise of the model's own weight."""
        if weight in self._masters:
            return self._masters[weight]
        return self._model_shard(weight)

    def _gather(self, weight: nn.Parameter) -> Tensor:
        """The model's own weight, unsharded, in the dtype that it computes with."""
        return weight.detach()

    def _model_shard(self, weight: nn.Parameter) -> Piece:
        """This rank's shard of the model's own weight."""
        return Piece(0, weight.detach())


class Zero3Placement(ZeroPlacement):
    """A model under ZeRO-3, whose hooks gather each module's weights, and prefetch in the order of the last pass."""

    split = True

    def __init__(self, engine: Any, masters: dict[nn.Parameter, Piece]) -> None:
        super().__init__(engine, masters)
        # DeepSpeed's owner of those hooks. An engine without an optimizer keeps it in the optimizer's place.
        self._hook_manager = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        self._remove_data_dependent_hooks(engine.module)

    def refresh(self) -> None:
        self.release()
        for weight, master in self._masters.items():
            padded_shard = self._model_shard(weight).values
            padded_shard[: len(master.values)] = master.values

    def release(self) -> None:
        # Without this, gathering after a pass that ended early fails with "Cannot partition a param in flight".
        self._hook_manager.empty_partition_cache()

    @contextmanager
    def sampling(self, gather: bool) -> Iterator[None]:
        """Replace DeepSpeed's hooks by gathering the full model once, or else each layer as it runs.

        The unit is the layer, and not the module, as prefill and decoding may call different modules inside a layer.
        """
        root = self.root.module
        layers = [] if gather else separable_layers(root.lm)
        layer_weights = {weight for layer in layers for weight in layer.parameters()}
        other_weights = [weight for weight in root.parameters() if weight not in layer_weights]
        with (
            self._without_deepspeed_hooks(),
            deepspeed.zero.GatheredParameters(other_weights),
            ExitStack() as gathered_layer,
            ExitStack() as layer_hooks,
        ):

            def gather_layer(layer: nn.Module, _: Any) -> None:
                gathered_layer.close()  # frees the previous layer
                gathered_layer.enter_context(deepspeed.zero.GatheredParameters(list(layer.parameters())))

            for layer in layers:
                layer_hooks.enter_context(layer.register_forward_pre_hook(gather_layer))
            yield

    def _gather(self, weight: nn.Parameter) -> Tensor:
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()

    def _model_shard(self, weight: Any) -> Piece:
        start = deepspeed.comm.get_rank() * weight.ds_tensor.numel()
        return Piece(start, weight.ds_tensor.detach())

    def _remove_data_dependent_hooks(self, root: Any) -> None:
        """Remove DeepSpeed's hooks from the modules that run a different number of times in each rank.

        Every rank has to run the same hooks. But an activation, which has no weights, runs once for each expert that a
        token chose. The inner modules of an MLP, and of a head with LoRA, run once for each tile or chunk of tokens.
        """
        modules = [module for module in root.modules() if not list(module.parameters())]
        head = root.lm.get_output_embeddings()
        for outer in [*dense_mlps(root.lm), *([] if head is None else [head])]:
            inner_modules = [module for child in outer.children() for module in child.modules()]
            for module in inner_modules:
                for weight in module.parameters(recurse=False):
                    deepspeed.zero.register_external_parameter(outer, weight)  # so its own hook gathers it
            modules += inner_modules

        hook_dict_ids = set()
        for module in modules:
            hook_dict_ids.add(id(module._forward_pre_hooks))
            hook_dict_ids.add(id(module._forward_hooks))
        for handles in (self._hook_manager.forward_hooks, self._hook_manager.backward_hooks):
            unwanted = [handle for handle in handles if id(handle.hooks_dict_ref()) in hook_dict_ids]
            for handle in unwanted:
                handle.remove()
                handles.remove(handle)

    @contextmanager
    def _without_deepspeed_hooks(self) -> Iterator[None]:
        """Take all of DeepSpeed's hooks off the model within this block, and put them back in their old order."""
        manager = self._hook_manager
        handles = [*manager.forward_hooks, *manager.backward_hooks, manager.fwd_pre_hook]
        hook_dicts = [handle.hooks_dict_ref() for handle in handles]
        snapshots = [dict(hook_dict) for hook_dict in hook_dicts]
        for handle in handles:
            del handle.hooks_dict_ref()[handle.id]
        try:
            yield
        finally:
            for hook_dict, snapshot in zip(hook_dicts, snapshots, strict=True):
                hook_dict.clear()
                hook_dict.update(snapshot)
