"""Llama's rotary position embedding of queries and keys, in one kernel. transformers takes ten."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

HEADS_PER_PROGRAM = 8


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for the queries and for the keys.

    Args:
        query: [batch, heads, tokens, dim]. The result is stored token by token, as attention kernels read it.
        key: [batch, key heads, tokens, dim]
        cos: [batch or 1, tokens, dim]. It takes no gradient.
        sin: Likewise.
    """
    shape = (len(query), *cos.shape[1:])
    return _Rotary.apply(query, key, cos.expand(shape).contiguous(), sin.expand(shape).contiguous())


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _launch(query, key, cos, sin, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor, Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return *_launch(grad_query, grad_key, cos, sin, transposed=True), None, None


def _launch(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    query = query.transpose(1, 2).contiguous()  # [batch, tokens, heads, dim], which is how it is stored already
    key = key.transpose(1, 2).contiguous()
    rotated_query = torch.empty_like(query)
    rotated_key = torch.empty_like(key)
    batch, tokens, heads, dim = query.shape
    _rotary_kernel[batch * tokens, triton.cdiv(heads, HEADS_PER_PROGRAM)](
        query,
        key,
        cos,
        sin,
        rotated_query,
        rotated_key,
        QUERY_HEADS=heads,
        KEY_HEADS=key.shape[2],
        HALF=dim // 2,
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        TRANSPOSED=transposed,
        num_warps=2,
    )
    return rotated_query.transpose(1, 2), rotated_key.transpose(1, 2)


@triton.jit
def _rotary_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    rotated_query_ptr: tl.tensor,
    rotated_key_ptr: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Multiplies each pair (x[i], x[HALF + i]) by a 2 x 2 matrix, or for the backward pass by its transpose."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = columns < HALF

    angles = token * 2 * HALF + columns
    first_from_first = tl.load(cos_ptr + angles, in_half).to(tl.float32)
    second_from_second = tl.load(cos_ptr + angles + HALF, in_half).to(tl.float32)
    first_from_second = -tl.load(sin_ptr + angles, in_half).to(tl.float32)
    second_from_first = tl.load(sin_ptr + angles + HALF, in_half).to(tl.float32)
    if TRANSPOSED:
        first_from_second, second_from_first = second_from_first, first_from_second
    matrix = (first_from_first, first_from_second, second_from_first, second_from_second)

    query_offsets = (token * QUERY_HEADS + heads) * 2 * HALF + columns
    _multiply_pairs(query_ptr, rotated_query_ptr, query_offsets, in_half & (heads < QUERY_HEADS), matrix, HALF)
    key_offsets = (token * KEY_HEADS + heads) * 2 * HALF + columns
    _multiply_pairs(key_ptr, rotated_key_ptr, key_offsets, in_half & (heads < KEY_HEADS), matrix, HALF)


@triton.jit
def _multiply_pairs(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,
    offsets: tl.tensor,
    exists: tl.tensor,
    matrix: tl.tuple,
    HALF: tl.constexpr,
) -> None:
    first = tl.load(input_ptr + offsets, exists).to(tl.float32)
    second = tl.load(input_ptr + offsets + HALF, exists).to(tl.float32)
    tl.store(output_ptr + offsets, matrix[0] * first + matrix[1] * second, exists)
    tl.store(output_ptr + offsets + HALF, matrix[2] * first + matrix[3] * second, exists)
