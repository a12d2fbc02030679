"""Looking after a model object that the caller passed as the policy, and will go on using after the run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sharding.models.prepared_model import PreparedModel
from sharding.models.unsharded_model import UnshardedModel


class CallersModel:
    """What a Sharder owes to the caller's model object. It stays empty if the policy was loaded by name.

    A Sharder that leaves a model unusable trains a copy, whose weights are written back at the end. One that trains the
    object in place may round an adapter's base to bf16, so the original values are restored at the end.
    """

    def __init__(self) -> None:
        self._original: Any = None  # the caller's object, if a copy of it is trained
        self._unrounded: dict[nn.Parameter, Tensor] = {}  # on the host

    def copy_for_training(self, module: Any) -> UnshardedModel:
        """Return a copy of `module` to train, and remember `module` for `receive_trained_weights`."""
        self._original = module
        return UnshardedModel.copy_of(module, module.get_parameter)

    def receive_trained_weights(self, policy: PreparedModel) -> None:
        """If `policy` is a copy of the caller's object, write its trained weights back. Every rank calls this."""
        if self._original is None:
            return
        for name, weight in self._original.named_parameters():
            if weight.requires_grad:
                weight.data.copy_(policy.whole(name))

    def back_up_before_rounding(self, module: Any, names: Iterable[str]) -> None:
        """Keep the values of the weights `names` of `module`, which are about to be cast to bf16 in place."""
        self._unrounded = {}
        for name in names:
            weight = module.get_parameter(name)
            if weight.dtype in (torch.float32, torch.float16):
                self._unrounded[weight] = weight.detach().cpu()

    def restore_rounded_weights(self) -> None:
        """Put back the values that `back_up_before_rounding` kept."""
        while self._unrounded:
            weight, values = self._unrounded.popitem()
            weight.data = values.to(weight.device)
