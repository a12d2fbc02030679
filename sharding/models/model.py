"""A prepared model, as the other packages see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sharding.launch.ranks import Ranks
from sharding.models.placement import Piece, Placement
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
        with self._own_adapter():
            awaits_backward = False
            try:
                result = self._compute(work, whole=not self.placement.split)
                awaits_backward = torch.is_grad_enabled()
                return result
            finally:
                if not awaits_backward:
                    self.placement.release()

    @torch.no_grad()
    def run_apart(self, work: Callable[[Any], R]) -> R:
        """`run` without gradients, for work in which each rank makes as many forward passes as it needs."""
        whole = self.gather or not self.placement.split
        with self._own_adapter(), self.placement.sampling(self.gather):
            return self._compute(work if whole else lambda lm: self._in_lockstep(work, lm), whole)

    def in_float32(self) -> Model:
        """The same weights, computing in float32."""
        return replace(self, bf16=False)

    def whole(self, name: str) -> Tensor:
        return self.placement.whole(self.weights[name])

    def parts(self, trainable: bool = False) -> dict[str, Tensor]:
        """This rank's parts of the weights, or of those that are trained. They can be written to."""
        self.placement.release()
        return {name: self.placement.local(w) for name, w in self.weights.items() if w.requires_grad or not trainable}

    def pieces(self) -> dict[str, Piece]:
        """`parts` with their places and without padding, or those of the frozen adapter if this model is one."""
        sizes, pieces = {name: weight.numel() for name, weight in self.outline.named_parameters()}, {}
        for name, part in (self.adapter or self.parts()).items():
            start = self.placement.start(self.weights[name])
            room = max(0, sizes[name] - start)
            pieces[name] = Piece(start, part if part.numel() <= room else part[:room])
        return pieces

    def _compute(self, work: Callable[[Any], R], whole: bool) -> R:
        results = []

        def compute(lm: Any) -> Any:
            # The cache would keep a bf16 copy of every weight that has been gathered.
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=whole):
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
            for name, part in self.parts(trainable=True).items():
                held = part.clone()
                part.copy_(self.adapter[name])
                self.adapter[name] = held
