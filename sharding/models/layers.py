"""A model's layers, which are the units of sharding, casting, compiling and gradient checkpointing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sharding.errors import UserError
from sharding.models.precision import weight_owners, weights_as

# The running pass's compute dtype, and whether it takes the compiled layers.
_pass: ContextVar[tuple[torch.dtype | None, bool]] = ContextVar("pass", default=(None, False))


def find_layers(lm: Any) -> list[Any]:
    layers = [module for module in lm.modules() if isinstance(module, GradientCheckpointingLayer)]
    return layers or [module for module in lm.modules() if type(module).__name__ in (lm._no_split_modules or ())]


def separable_layers(lm: Any) -> list[Any]:
    """The outermost layers whose weights nothing else uses. Weights that are tied have to be gathered together."""

    def uses(module: Any) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere, layers = uses(lm), find_layers(lm)
    inner = {module for layer in layers for child in layer.children() for module in child.modules()}
    return [layer for layer in layers if layer not in inner and uses(layer).items() <= everywhere.items()]


def has_forward_of(module: Any, known: Any) -> bool:
    """Whether the module's code is that of the class `known`. Most families copy Llama's under their own names."""
    code = getattr(type(module).forward, "__code__", None)
    wanted = known.forward.__code__
    return code is not None and (code.co_code, code.co_names) == (wanted.co_code, wanted.co_names)


@contextmanager
def layer_settings(dtype: torch.dtype | None, compiled: bool) -> Iterator[None]:
    """How the layers that `wrap_layers` has prepared compute, within this."""
    token = _pass.set((dtype, compiled))
    try:
        yield
    finally:
        _pass.reset(token)


def pass_dtype() -> torch.dtype | None:
    """What the running pass casts weights to. A recomputation has to cast them again."""
    return _pass.get()[0]


def wrap_layers(lm: Any, checkpointing: bool, compiling: bool) -> list[Any]:
    """Make each layer follow `layer_settings`, and recompute its activations in backward if `checkpointing`.

    Hugging Face's own checkpointing needs training mode, which brings dropout.
    Returns the modules for which `del module.forward` undoes it.
    """
    layers = find_layers(lm)
    for flag, asked in (("gradient_checkpointing", checkpointing), ("torch_compile", compiling)):
        if asked and not layers:
            raise UserError(f"{type(lm).__name__} names no layers, which --{flag} needs. Pass --{flag} false.")
    for layer in layers:
        layer.forward = MethodType(_wrapped_forward(layer, checkpointing, compiling), layer)
    return layers


def _wrapped_forward(layer: Any, checkpointing: bool, compiling: bool) -> Any:
    owners = weight_owners(layer)
    eager = type(layer).forward
    compiled = eager
    if compiling:
        # Every micro-batch has another length. Rounding as eager does keeps the policy and the reference equal.
        compiled = torch.compile(eager, dynamic=True, options={"emulate_precision_casts": True})

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        dtype, is_compiled = _pass.get()  # read here, as a recomputation comes later and in another thread

        def compute(*args: Any) -> Any:
            with weights_as(owners, dtype):
                return (compiled if is_compiled else eager)(layer, *args, **kwargs)

        if checkpointing and torch.is_grad_enabled():
            return checkpoint(compute, *args, use_reentrant=False)
        return compute(*args)

    return forward
