"""Making ZeRO-3 free a module's weights in a backward pass whose forward pass was not the latest."""

from __future__ import annotations

from typing import Any

import torch


class WaitingPasses:
    """DeepSpeed's counters for each forward pass of `root` that has not had its backward pass yet.

    A module's weights are freed when its `ds_grads_remaining` has counted down to 0, and every forward pass starts
    that count again. An earlier pass would count from 0, and end with the whole model gathered.
    """

    def __init__(self, root: torch.nn.Module) -> None:
        self._modules: list[Any] = list(root.modules())
        self._counters: list[list[int]] = []  # oldest pass first
        root.register_forward_hook(self._record)

    def resume_latest(self) -> None:
        """Before a backward pass: restore the counters of the latest forward pass that is still waiting."""
        if self._counters:
            for module, count in zip(self._modules, self._counters.pop(), strict=True):
                vars(module)["ds_grads_remaining"] = count  # `setattr` on a module is slow

    def clear(self) -> None:
        """Forget the passes that never got a backward pass."""
        self._counters.clear()

    def _record(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            self._counters.append([vars(module).get("ds_grads_remaining", 0) for module in self._modules])
