"""A prepared model, as the other packages see it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

R = TypeVar("R")


@dataclass(frozen=True)
class Model:
    """A Hugging Face model, bare or inside a peft wrapper. Every forward pass goes through `run`."""

    module: Any
    device: torch.device
    bf16: bool = False
    fresh_adapter: bool = False
    adapter_off: bool = False

    @property
    def lm(self) -> Any:
        """The Hugging Face model. LoRA's layers sit inside it, so it needs no wrapper to compute."""
        return self.module.get_base_model() if hasattr(self.module, "get_base_model") else self.module

    def run(self, work: Callable[[Any], R]) -> R:
        """Call `work(lm)` with the weights ready to use, at the compute precision."""
        with (
            self.module.disable_adapter() if self.adapter_off else nullcontext(),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16),
        ):
            return work(self.lm)

    def in_float32(self) -> Model:
        """The same weights, computing in float32."""
        return replace(self, bf16=False)

    def without_adapter(self) -> Model | None:
        """The same weights with the adapter off, if that is the model as training began."""
        return replace(self, adapter_off=True) if self.fresh_adapter else None

    def snapshot(self) -> Any:
        """A copy of the module. Weights that are not trained, such as an adapter's base, are shared."""
        shared = {id(weight): weight for weight in self.module.parameters() if not weight.requires_grad}
        return copy.deepcopy(self.module, shared)
