"""`silu(gate) * up`, which saves only its inputs for the backward pass."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024  # values of one token


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    return _SwiGLU.apply(gate.contiguous(), up.contiguous())


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        output = torch.empty_like(gate)
        _forward_kernel[_grid(gate)](gate, up, output, gate.shape[-1], BLOCK)
        ctx.save_for_backward(gate, up)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.empty_like(gate)
        grad_up = torch.empty_like(up)
        _backward_kernel[_grid(gate)](gate, up, grad_output.contiguous(), grad_gate, grad_up, gate.shape[-1], BLOCK)
        return grad_gate, grad_up


def _grid(gate: Tensor) -> tuple[int]:
    width = gate.shape[-1]
    return (gate.numel() // width * triton.cdiv(width, BLOCK),)


@triton.jit
def _own_block(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's values, and which of them exist."""
    blocks_per_token = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks_per_token).to(tl.int64)
    columns = tl.program_id(0) % blocks_per_token * BLOCK + tl.arange(0, BLOCK)
    return token * WIDTH + columns, columns < WIDTH


@triton.jit
def _forward_kernel(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, output_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offsets, exists = _own_block(WIDTH, BLOCK)
    gate = tl.load(gate_ptr + offsets, exists).to(tl.float32)
    up = tl.load(up_ptr + offsets, exists).to(tl.float32)
    tl.store(output_ptr + offsets, gate * tl.sigmoid(gate) * up, exists)


@triton.jit
def _backward_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, exists = _own_block(WIDTH, BLOCK)
    gate = tl.load(gate_ptr + offsets, exists).to(tl.float32)
    up = tl.load(up_ptr + offsets, exists).to(tl.float32)
    grad_output = tl.load(grad_output_ptr + offsets, exists).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    silu_slope = sigmoid + silu * (1 - sigmoid)
    tl.store(grad_gate_ptr + offsets, grad_output * up * silu_slope, exists)
    tl.store(grad_up_ptr + offsets, grad_output * silu, exists)
