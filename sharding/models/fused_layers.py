"""Patching a model's norms, rotary embeddings and gated MLPs to use the Triton kernels of `sharding.kernels`.

A module is patched if its code is Llama's, as that of most model families is. `torch.compile` is given the plain code,
which it fuses by itself.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from sharding.errors import first_line
from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward
from sharding.models.layers import has_forward_of, has_same_code

log = logging.getLogger("policy_zoo")

_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")


def fuse_layers(lm: Any, device: torch.device, bf16: bool) -> list[ForwardPatch]:
    """Patch the modules of `lm` that a kernel suits, if the kernels work on `device`, and return the patches."""
    if not _kernels_match_torch(device, torch.bfloat16 if bf16 else torch.float32):
        return []
    patches = []
    for module in lm.modules():
        forward = None if is_patched(module) else _fused_forward_for(module)
        if forward:
            patches.append(patched_forward(module, MethodType(forward, module)))
    return patches


def _fused_forward_for(module: Any) -> Callable[..., Any] | None:
    if has_forward_of(module, llama.LlamaRMSNorm) and module.weight.ndim == 1:
        return _norm_forward
    if has_forward_of(module, llama.LlamaMLP) and type(module.act_fn) in (nn.SiLU, SiLUActivation):
        return _mlp_forward
    return _with_fused_rotary(type(module).forward)


def _norm_forward(norm: Any, hidden_states: Tensor) -> Tensor:
    from sharding.kernels.rms_norm import rms_norm

    if torch.compiler.is_compiling():
        return type(norm).forward(norm, hidden_states)
    return rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    from sharding.kernels.swiglu import swiglu

    if torch.compiler.is_compiling():
        return type(mlp).forward(mlp, x)
    return mlp.down_proj(swiglu(mlp.gate_proj(x), mlp.up_proj(x)))


def _apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    from sharding.kernels.rotary import rotate

    has_usual_shapes = query.ndim == 4 and cos.shape[1:] == query.shape[2:] == key.shape[2:]
    if torch.compiler.is_compiling() or options or not has_usual_shapes or cos.requires_grad:
        return llama.apply_rotary_pos_emb(query, key, cos, sin, **options)
    return rotate(query, key, cos, sin)


@cache
def _with_fused_rotary(forward: Any) -> Callable[..., Any] | None:
    """A copy of an attention class's `forward` that calls our kernel, or None unless it calls Llama's rotary code.

    That code is a function of the model's Python module. Replacing it there would change every model in the process,
    so the copy gets globals of its own.
    """
    if not isinstance(forward, FunctionType) or "apply_rotary_pos_emb" not in forward.__code__.co_names:
        return None
    names = forward.__globals__
    if not all(has_same_code(names.get(name), getattr(llama, name)) for name in _ROTARY_FUNCTIONS):
        return None
    own_names = names | {"apply_rotary_pos_emb": _apply_rotary}
    copy = FunctionType(forward.__code__, own_names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


@cache
@torch.enable_grad()
def _kernels_match_torch(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Triton runs here, which takes a C compiler, and gives torch's outputs and gradients."""
    generator = torch.Generator().manual_seed(0)

    def random_input(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype).requires_grad_()

    def require_same(kernel: Callable[..., Any], plain: Callable[..., Any], *inputs: Tensor) -> None:
        results = []
        for function in (kernel, plain):
            output = function(*inputs)
            if isinstance(output, tuple):
                output = torch.cat(output, dim=1)
            grad_output = torch.arange(output.numel(), device=device).sin().view(output.shape).to(output)
            results.append([output, *torch.autograd.grad(output, inputs, grad_output)])
        tolerance = 0.1 if dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close(results[0], results[1], rtol=tolerance, atol=tolerance)

    x = random_input(5, 24)
    cos, sin = random_input(2, 1, 3, 8).detach()
    try:
        from sharding.kernels.rms_norm import rms_norm
        from sharding.kernels.rotary import rotate
        from sharding.kernels.swiglu import swiglu

        require_same(swiglu, lambda gate, up: functional.silu(gate) * up, x, random_input(5, 24))
        require_same(
            partial(rms_norm, epsilon=0.1),
            lambda x, weight: functional.rms_norm(x, weight.shape, weight, 0.1),
            x,
            random_input(24),
        )
        require_same(
            partial(rotate, cos=cos, sin=sin),
            partial(llama.apply_rotary_pos_emb, cos=cos, sin=sin),
            random_input(1, 4, 3, 8),
            random_input(1, 2, 3, 8),
        )
    except Exception as error:  # a compiler can fail in any way
        log.info("The layers keep torch's kernels, which is slower. Triton's failed their check: %s", first_line(error))
        return False
    return True
