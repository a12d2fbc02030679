"""RMSNorm with many rows to a program. torch's kernel takes one, which is slow for a norm over each attention head."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # values that a program holds at a time, unless one row has more
BACKWARD_PROGRAMS = 1024  # each sums the weight's gradient over its own rows, so the order of the sum is fixed


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`x` [..., width] over its root mean square, times `weight` [width], in the dtype of `x`."""
    return _RMSNorm.apply(x.contiguous(), weight, epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows = x.numel() // len(weight)
        tile = _tile(len(weight))
        output = torch.empty_like(x)
        _forward_kernel[(triton.cdiv(rows, tile["BLOCK_ROWS"]),)](x, weight, output, rows, epsilon, **tile)
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        rows = x.numel() // len(weight)
        tile = _tile(len(weight))
        programs = min(BACKWARD_PROGRAMS, triton.cdiv(rows, tile["BLOCK_ROWS"]))
        grad_x = torch.empty_like(x)
        grad_weights = x.new_empty(programs, len(weight), dtype=torch.float32)
        _backward_kernel[(programs,)](
            x, weight, grad_output.contiguous(), grad_x, grad_weights, rows, ctx.epsilon, **tile
        )
        grad_weight = grad_weights.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None


def _tile(width: int) -> dict[str, int]:
    block_width = triton.next_power_of_2(width)
    return {
        "WIDTH": width,
        "BLOCK_WIDTH": block_width,
        "BLOCK_ROWS": max(1, TILE // block_width),
        "num_warps": min(16, max(4, block_width // 512)),
    }


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    row_count: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    exists = (rows < row_count) & (columns < WIDTH)
    offsets = rows * WIDTH + columns
    x = tl.load(x_ptr + offsets, exists, other=0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, columns < WIDTH).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    tl.store(output_ptr + offsets, x * inverse_rms * weight, exists)


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    row_count: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    weight = tl.load(weight_ptr + columns, columns < WIDTH, other=0).to(tl.float32)
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    while first_row < row_count:
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        exists = (rows < row_count) & (columns < WIDTH)
        offsets = rows * WIDTH + columns
        x = tl.load(x_ptr + offsets, exists, other=0).to(tl.float32)
        grad_output = tl.load(grad_output_ptr + offsets, exists, other=0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
        normalized = tl.where(exists, x * inverse_rms, 0)
        grad_normalized = grad_output * weight
        along_x = tl.sum(grad_normalized * normalized, 1, keep_dims=True) / WIDTH  # a longer x has the same output
        tl.store(grad_x_ptr + offsets, (grad_normalized - normalized * along_x) * inverse_rms, exists)
        grad_weight += grad_output * normalized
        first_row += tl.num_programs(0) * BLOCK_ROWS
    own_row = tl.program_id(0) * WIDTH + columns
    tl.store(grad_weights_ptr + own_row, tl.sum(grad_weight, 0, keep_dims=True), columns < WIDTH)
