"""A 4-bit linear layer that can be sharded: its weight is one parameter of bytes, which has the scales in it too.

bitsandbytes keeps the scales, a ninth of the memory, in a Python object beside the parameter, where no Sharder sees
them. The numbers and the kernels here are still bitsandbytes'.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_ALIGNMENT = 64  # bytes; the kernels read many values at a time


class _Section(NamedTuple):
    """Where one of bitsandbytes' tensors lies in the packed bytes."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


@dataclass(frozen=True)
class PackedLayout:
    """How to read a packed weight. It is all of bitsandbytes' `QuantState` but the tensors.

    Attributes:
        sections: One for each tensor of `_tensors_of`.
        shape: The matrix's, (outputs, inputs).
        dtype: The one that the matrix was quantized from.
        quant_type: "nf4" or "fp4".
        blocksize: The number of weights that share a scale.
        nested_blocksize: The number of scales that share a scale of their own, or None if they are not quantized.
    """

    sections: tuple[_Section, ...]
    shape: torch.Size
    dtype: torch.dtype
    quant_type: str
    blocksize: int
    nested_blocksize: int | None

    @classmethod
    def of(cls, codes: Tensor, state: Any) -> PackedLayout:
        """The layout for the 4-bit `codes` of a matrix and their `QuantState`."""
        sections = []
        start = 0
        for tensor in _tensors_of(codes, state):
            stop = start + tensor.nbytes
            sections.append(_Section(start, stop, tensor.dtype, tensor.shape))
            start = stop + -stop % _ALIGNMENT
        nested_blocksize = state.state2.blocksize if state.nested else None
        return cls(tuple(sections), state.shape, state.dtype, state.quant_type, state.blocksize, nested_blocksize)

    @property
    def packed_shape(self) -> tuple[int, int]:
        """One column of bytes, as bitsandbytes' own weights are."""
        return self.sections[-1].stop, 1

    def pack(self, codes: Tensor, state: Any) -> Tensor:
        """Copy `codes` and the tensors of `state` into one tensor on the host."""
        packed = torch.zeros(self.packed_shape, dtype=torch.uint8, device="cpu")
        for section, tensor in zip(self.sections, _tensors_of(codes, state), strict=True):
            packed[section.start : section.stop, 0] = tensor.reshape(-1).view(torch.uint8)
        return packed

    def unpack(self, packed: Tensor) -> tuple[Tensor, Any]:
        """The codes and the `QuantState`, as views of the unsharded `packed`."""
        from bitsandbytes.functional import QuantState

        flat = packed.detach().contiguous().view(-1)
        tensors = [flat[start:stop].view(dtype).view(shape) for start, stop, dtype, shape in self.sections]
        codes, scales, table, *nested = tensors
        nested_state = None
        offset = None
        if nested:
            nested_scales, nested_table, offset = nested
            nested_state = QuantState(
                nested_scales, code=nested_table, blocksize=self.nested_blocksize, dtype=torch.float32
            )
        state = QuantState(scales, self.shape, table, self.blocksize, self.quant_type, self.dtype, offset, nested_state)
        return codes, state

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix that the unsharded `packed` stands for, in `dtype`."""
        from bitsandbytes.functional import dequantize_4bit

        codes, state = self.unpack(packed)
        if state.dtype == torch.float32:
            state.dtype = dtype  # the same values as by a cast, without the float32 matrix
        return dequantize_4bit(codes, state).to(dtype)


def _tensors_of(codes: Tensor, state: Any) -> list[Tensor]:
    tensors = [codes.data.view(torch.uint8).view(-1, 1), state.absmax, state.code]
    if state.nested:
        tensors += [state.state2.absmax, state.state2.code, state.offset]
    return tensors


class PackedLinear4bit(nn.Linear):
    """A linear layer whose frozen `weight` is packed as `layout` says. It computes in the dtype of its input."""

    layout: PackedLayout

    @classmethod
    def convert(cls, layer: Any, layout: PackedLayout) -> None:
        """Turn bitsandbytes' `layer` into one of these, in place. The caller gives it its packed weight."""
        layer.__class__ = cls
        layer.layout = layout
        del layer.quant_state

    @torch.compiler.disable  # tracing the views of the packed bytes with dynamic shapes takes minutes
    def forward(self, x: Tensor) -> Tensor:
        """The layer's output for `x`."""
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return _PackedMatmul.apply(x, self.weight, bias, self.layout)

    @property
    def W_q(self) -> Tensor:
        """The packed weight. By this attribute peft knows a layer whose `dequantize` gives DoRA its matrix."""
        return self.weight

    def dequantize(self) -> Tensor:
        """The layer's matrix."""
        return self.layout.dequantize(self.weight, self.layout.dtype)


class _PackedMatmul(torch.autograd.Function):
    """bitsandbytes' own function would keep views of the gathered weight, which ZeRO-3 then could not free.

    This one keeps the parameter, which a Sharder has filled again by the time of the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layout: PackedLayout) -> Tensor:
        from bitsandbytes import matmul_4bit

        ctx.weight = weight
        ctx.layout = layout
        codes, state = layout.unpack(weight)
        return matmul_4bit(x, codes, state, bias=bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        needs_grad_x, _, needs_grad_bias, _ = ctx.needs_input_grad
        grad_x = grad_output @ ctx.layout.dequantize(ctx.weight, grad_output.dtype) if needs_grad_x else None
        grad_bias = grad_output.reshape(-1, grad_output.shape[-1]).sum(0) if needs_grad_bias else None
        return grad_x, None, grad_bias, None
