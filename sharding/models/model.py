"""A prepared model, as the other packages see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sharding.launch.ranks import Ranks
from sharding.models.layers import find_layers, layer_settings
from sharding.models.parking import Parking
from sharding.models.placement import Piece, Placement
from sharding.models.precision import weight_owners, weights_as
from sharding.models.unplaced import bare

R = TypeVar("R")


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A Hugging Face model, bare or inside a peft wrapper. Every forward pass goes through `run` or `run_apart`."""

    module: Any
    outline: Any  # the module before it was placed, with stand-ins for its weights
    weights: dict[str, nn.Parameter]  # by their names in the module
    placement: Placement
    ranks: Ranks
    bf16: bool
    gather: bool  # for `run_apart`
    adapter_off: bool = False
    adapter: dict[str, Tensor] | None = None  # this rank's parts of a frozen adapter, used in place of the module's
    casts: bool = False  # a pass casts the weights to its compute dtype
    compiled: bool = False  # `run` takes the compiled layers
    checksums: dict[str, int] = field(default_factory=dict)  # of the weights that are held in bf16, before rounding
    masters: dict[str, Tensor] | None = None  # a moving bf16 reference's parts, in float32 on the host
    parking: Parking | None = None

    @property
    def lm(self) -> Any:
        return bare(self.module)

    @property
    def has_adapter(self) -> bool:
        return bool(getattr(self.module, "peft_config", None))

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    def run(self, work: Callable[[Any], R]) -> R:
        """Call `work(lm)` with the weights ready to use, at the compute precision.

        Every rank makes the same passes. With gradients on, `work` returns tensors, or lists and tuples of them.
        """
        # ZeRO-3 gathers inside a layer's modules, which is too late to widen its weights. So it gathers by the layer.
        widens = self.casts and not self.bf16
        with self.on_device(), self._own_adapter():
            awaits_backward = False
            try:
                with self.placement.sampling(False) if widens else nullcontext():
                    result = self._compute(work, keeps_casts=False, compiled=self.compiled)
                awaits_backward = torch.is_grad_enabled()
                return result
            finally:
                if not awaits_backward:
                    self.placement.release()

    @torch.no_grad()
    def run_apart(self, work: Callable[[Any], R]) -> R:
        """`run` without gradients, for work in which each rank makes as many forward passes as it needs."""
        keeps_casts = self.bf16 and self.samples_alone
        own_work = work if self.samples_alone else lambda lm: self._in_lockstep(work, lm)
        with self.on_device(), self._own_adapter(), self.placement.sampling(self.gather):
            return self._compute(own_work, keeps_casts, compiled=False)

    @property
    def samples_alone(self) -> bool:
        """Whether all weights stay in place during `run_apart`, so that its passes involve no other rank."""
        return self.gather or not self.placement.split

    def on_device(self) -> AbstractContextManager[None]:
        """A model that is parked on the host is copied to the device once for all the passes within this."""
        return self.parking.on_device() if self.parking else nullcontext()

    def in_float32(self) -> Model:
        """The same weights, computing in float32 and without gradients. Those held in bf16 widen a layer at a time."""
        return replace(self, bf16=False, compiled=False)

    def whole(self, name: str) -> Tensor:
        return self.placement.whole(self.weights[name])

    def parts(self, trainable: bool = False) -> dict[str, Tensor]:
        """This rank's parts of the weights, or of those that are trained. Write to them, then `refresh`."""
        if self.parking:
            return self.parking.parts
        self.placement.release()
        return {name: self.placement.local(w) for name, w in self.weights.items() if w.requires_grad or not trainable}

    def exact_parts(self) -> dict[str, Tensor]:
        """The parts that define this model: a frozen adapter's, a moving reference's masters, or else `parts`."""
        return self.adapter or self.masters or self.parts()

    def refresh(self) -> None:
        """Make passes see what has been written to `exact_parts`."""
        if self.masters:
            for name, part in self.parts().items():
                part.copy_(self.masters[name])
        self.placement.refresh()

    def pieces(self) -> dict[str, Piece]:
        """`exact_parts` with their places and without padding."""
        sizes, pieces = {name: weight.numel() for name, weight in self.outline.named_parameters()}, {}
        for name, part in self.exact_parts().items():
            start = self.placement.start(self.weights[name])
            room = max(0, sizes[name] - start)
            pieces[name] = Piece(start, part if part.numel() <= room else part[:room])
        return pieces

    @cached_property
    def _owners_outside_layers(self) -> list[nn.Module]:
        return weight_owners(self.lm, outside=find_layers(self.lm))

    def _compute(self, work: Callable[[Any], R], keeps_casts: bool, compiled: bool) -> R:
        """With `keeps_casts` all weights are cast once, for many passes. Without, each layer casts its own."""
        results = []
        dtype = None
        if self.casts:
            dtype = torch.bfloat16 if self.bf16 else torch.float32

        def compute(lm: Any) -> Any:
            with (
                torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=keeps_casts),
                weights_as(weight_owners(lm) if keeps_casts else self._owners_outside_layers, dtype),
                layer_settings(None if keeps_casts else dtype, compiled),
            ):
                result = work(lm)
            results.append(result)
            return result if torch.is_grad_enabled() else None  # a Sharder looks into it for its backward hooks

        hooked = self.placement.root(compute)
        result = results.pop()
        return hooked if torch.is_grad_enabled() else result

    def _in_lockstep(self, work: Callable[[Any], R], lm: Any) -> R:
        """Each pass needs all ranks, so one that has finished makes idle passes until the others have too."""

        def announce(*_: Any) -> None:
            self.ranks.any(True)

        with lm.register_forward_pre_hook(announce):
            result = work(lm)
        while self.ranks.any(False):
            lm(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.device), use_cache=False)
        return result

    @contextmanager
    def _own_adapter(self) -> Iterator[None]:
        self._swap_adapters()
        try:
            with self.module.disable_adapter() if self.adapter_off else nullcontext():
                yield
        finally:
            self._swap_adapters()

    def _swap_adapters(self) -> None:
        """Two adapters share one base, which no Sharder could do for two models."""
        if self.adapter:
            parts = self.parts(trainable=True)
            if self.device.type == "cuda" and any(part.is_cpu for part in parts.values()):
                torch.cuda.synchronize(self.device)  # queued passes have yet to read these offloaded shards
            for name, part in parts.items():
                held = part.clone()
                part.copy_(self.adapter[name])
                self.adapter[name] = held
            self.placement.refresh()
