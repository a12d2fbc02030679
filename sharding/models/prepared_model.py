"""A model that a Sharder has loaded, placed and patched, as the other packages see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sharding.activations.gradient_checkpointing import layer_settings
from sharding.distributed.ranks import Ranks
from sharding.distributed.sequence_parallel import SequenceParallelGroup
from sharding.models.adapter_layout import AdapterLayout
from sharding.models.host_offload import HostOffload
from sharding.models.layers import find_layers
from sharding.models.lora import has_adapter, unwrap_peft
from sharding.models.mixed_precision import weight_owners, weights_as
from sharding.models.placement import Piece, Placement

R = TypeVar("R")


@dataclass(frozen=True, kw_only=True, eq=False)
class PreparedModel:
    """A Hugging Face model that a Sharder has laid out. Every forward pass goes through `run` or `run_apart`.

    `Sharder.policy` is one, and `Sharder.frozen` and `Sharder.reference` return one.

    Attributes:
        module: The Hugging Face model, or the peft wrapper around it.
        outline: A copy of `module` from before it was placed, whose weights are placeholders. It has their names and
            unsharded shapes, and takes no memory for them.
        weights: The parameters of `module` as the Sharder holds them, by name.
        placement: Reads and writes those parameters.
        ranks: The run's processes.
        sequence_group: The ranks that split each micro-batch's tokens, or None without sequence parallelism.
        bf16: Whether forward passes compute in bf16.
        gather: Whether `run_apart` gathers the full model in each rank.
        adapter_off: Whether forward passes disable the LoRA adapter, as for a reference that is the policy's base.
        adapter: This rank's shards of a frozen adapter, which forward passes use in place of the module's own.
        casts: Whether a forward pass casts the weights to its compute dtype.
        compiled: Whether `run` uses the compiled layers.
        checksums: For each weight that is stored in bf16, the checksum of its values before they were rounded.
        masters: For a moving reference that is stored in bf16, this rank's shards in float32 on the host.
        parking: Keeps the weights on the host between uses, with `--offload_frozen_models`.
        adapter_layout: For a policy with an adapter, what that adapter's files hold.
        processor_files: For a multimodal policy, the files of its processor, which are saved with it.
    """

    module: Any
    outline: Any
    weights: dict[str, nn.Parameter]
    placement: Placement
    ranks: Ranks
    sequence_group: SequenceParallelGroup | None = None
    bf16: bool
    gather: bool
    adapter_off: bool = False
    adapter: dict[str, Tensor] | None = None
    casts: bool = False
    compiled: bool = False
    checksums: dict[str, int] = field(default_factory=dict)
    masters: dict[str, Tensor] | None = None
    parking: HostOffload | None = None
    adapter_layout: AdapterLayout | None = None
    processor_files: dict[str, bytes] = field(default_factory=dict)

    @property
    def lm(self) -> Any:
        """The Hugging Face model, without any peft wrapper. LoRA's layers are inside it."""
        return unwrap_peft(self.module)

    @property
    def has_adapter(self) -> bool:
        """Whether the model has a LoRA adapter."""
        return has_adapter(self.module)

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""
        return self.ranks.device

    def run(self, work: Callable[[Any], R]) -> R:
        """Return `work(lm)`, with the weights ready to use in the compute dtype.

        Args:
            work: Makes the forward passes, the same number in every rank. With gradients on, it has to return tensors,
                or lists and tuples of them, for the Sharder to attach its backward hooks to.
        """
        # ZeRO-3 gathers inside a layer's modules, which is too late to upcast the layer's weights.
        # In its sampling mode it gathers a layer at a time.
        upcasts = self.casts and not self.bf16
        with self.on_device(), self._use_own_adapter():
            backward_follows = False
            try:
                with self.placement.sampling(False) if upcasts else nullcontext():
                    result = self._compute(work, cast_once=False, compiled=self.compiled)
                backward_follows = torch.is_grad_enabled()
                return result
            finally:
                if not backward_follows:
                    self.placement.release()

    @torch.no_grad()
    def run_apart(self, work: Callable[[Any], R]) -> R:
        """Like `run` without gradients, but `work` may make a different number of forward passes in each rank."""
        cast_once = self.bf16 and self.samples_alone
        if not self.samples_alone:
            work = partial(self._run_in_lockstep, work)
        with self.on_device(), self._use_own_adapter(), self.placement.sampling(self.gather):
            return self._compute(work, cast_once, compiled=False)

    @property
    def samples_alone(self) -> bool:
        """Whether each rank holds all weights during `run_apart`, so that its forward passes involve no other rank."""
        return self.gather or not self.placement.split

    def on_device(self) -> AbstractContextManager[None]:
        """A context that copies an offloaded model to the device once, for all the forward passes within it."""
        return self.parking.on_device() if self.parking else nullcontext()

    def in_float32(self) -> PreparedModel:
        """A view of this model that computes in float32, for use without gradients.

        Weights that are stored in bf16 are upcast a layer at a time.
        """
        return replace(self, bf16=False, compiled=False)

    def whole(self, name: str) -> Tensor:
        """The unsharded values of the weight `name`, only for reading. Every rank calls this at once."""
        return self.placement.whole(self.weights[name])

    def parts(self, trainable: bool = False) -> dict[str, Tensor]:
        """This rank's shards of the weights, by name. After writing to them, call `refresh`.

        Args:
            trainable: Whether to return only the weights that are trained.
        """
        if self.parking:
            return self.parking.parts
        self.placement.release()
        return {
            name: self.placement.local(weight)
            for name, weight in self.weights.items()
            if weight.requires_grad or not trainable
        }

    def exact_parts(self) -> dict[str, Tensor]:
        """The shards that define this model: `adapter` or `masters` if it has them, and otherwise `parts()`."""
        return self.adapter or self.masters or self.parts()

    def refresh(self) -> None:
        """Make forward passes see what has been written to `exact_parts`."""
        if self.masters:
            for name, shard in self.parts().items():
                shard.copy_(self.masters[name])
        self.placement.refresh()

    def pieces(self) -> dict[str, Piece]:
        """The shards of `exact_parts` without their padding, each with its offset in the flattened weight."""
        full_sizes = {name: weight.numel() for name, weight in self.outline.named_parameters()}
        pieces = {}
        for name, shard in self.exact_parts().items():
            start = self.placement.start(self.weights[name])
            remaining = max(0, full_sizes[name] - start)
            if shard.numel() > remaining:
                shard = shard[:remaining]
            pieces[name] = Piece(start, shard)
        return pieces

    @cached_property
    def _owners_outside_layers(self) -> list[nn.Module]:
        return weight_owners(self.lm, outside=find_layers(self.lm))

    def _compute(self, work: Callable[[Any], R], cast_once: bool, compiled: bool) -> R:
        """Call `work` through the Sharder's root module, in the compute dtype.

        With `cast_once`, all weights are cast up front, for many forward passes. Otherwise each layer casts its own.
        """
        dtype = None
        if self.casts:
            dtype = torch.bfloat16 if self.bf16 else torch.float32
        layer_dtype = None if cast_once else dtype
        results = []

        def compute(lm: Any) -> Any:
            owners = weight_owners(lm) if cast_once else self._owners_outside_layers
            with (
                torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=cast_once),
                weights_as(owners, dtype),
                layer_settings(layer_dtype, compiled),
            ):
                result = work(lm)
            results.append(result)
            # A Sharder searches what its root returns for tensors to attach backward hooks to.
            # Without gradients the result can be any object, so it bypasses the root.
            return result if torch.is_grad_enabled() else None

        result_with_hooks = self.placement.root(compute)
        plain_result = results.pop()
        return result_with_hooks if torch.is_grad_enabled() else plain_result

    def _run_in_lockstep(self, work: Callable[[Any], R], lm: Any) -> R:
        """Each forward pass needs all ranks, so one that has finished makes dummy passes until the others have too."""

        def announce_pass(*_: Any) -> None:
            self.ranks.any(True)

        with lm.register_forward_pre_hook(announce_pass):
            result = work(lm)
        while self.ranks.any(False):  # true as long as another rank announces a pass
            lm(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.device), use_cache=False)
        return result

    @contextmanager
    def _use_own_adapter(self) -> Iterator[None]:
        """Apply `adapter` and `adapter_off` to the module, which a reference may share with the policy."""
        self._swap_adapters()
        try:
            with self.module.disable_adapter() if self.adapter_off else nullcontext():
                yield
        finally:
            self._swap_adapters()

    def _swap_adapters(self) -> None:
        """Exchange the values in `adapter` with those of the module's adapter.

        This lets two adapters share one base, which no Sharder could do for two models.
        """
        if not self.adapter:
            return
        shards = self.parts(trainable=True)
        if self.device.type == "cuda" and any(shard.is_cpu for shard in shards.values()):
            torch.cuda.synchronize(self.device)  # queued passes have yet to read these offloaded shards
        for name, shard in shards.items():
            swapped_out = shard.clone()
            # Through `data`, so that a graph which waits meanwhile stays valid. It finds its own values back.
            shard.data.copy_(self.adapter[name])
            self.adapter[name] = swapped_out
        self.placement.refresh()
