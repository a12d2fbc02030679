"""A thin wrapper of the variable-length FlashAttention kernel that ships with torch. Its scores are float32.

Tensors are [tokens, heads, dim]. Sequence lengths are passed in tensors, so a new length needs no compilation and no
new CUDA graph.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.attention_hook import AttentionMaskSpec, AttentionScaling


class VarlenSequences(NamedTuple):
    """Where each sequence's queries and keys are. The fields are in the order of the kernel's arguments."""

    query_starts: Tensor  # [sequences + 1], int32: FlashAttention's cu_seqlens_q
    key_starts: Tensor  # [sequences + 1], int32: cu_seqlens_k
    max_queries: int  # in one sequence
    max_keys: int


class FlashOutput(NamedTuple):
    """What the forward kernel returns, and the backward kernel takes."""

    output: Tensor  # [queries, heads, dim]
    logsumexp: Tensor  # [heads, queries], of the scores
    rng_state: Tensor  # without dropout these two mean nothing, but the backward kernel requires them
    rng_offset: Tensor


def supports(query: Tensor, value: Tensor, mask_spec: AttentionMaskSpec, scaling: AttentionScaling) -> bool:
    """Whether the kernel can compute a layer with this dtype, head size, mask and scaling."""
    head_dim = query.shape[-1]
    supports_mask = mask_spec.is_causal or bool(mask_spec.window)
    supports_shape = head_dim == value.shape[-1] and head_dim in range(8, 257, 8)
    return query.dtype == torch.bfloat16 and not scaling.softcap and supports_mask and supports_shape


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: VarlenSequences,
    scale: float,
    causal: bool,
    window: int | None = None,
    key_counts: Tensor | None = None,
) -> FlashOutput:
    """Attention of each sequence's queries over that sequence's keys.

    Args:
        query: [queries, heads, dim]
        key: [keys, key heads, dim]
        value: [keys, key heads, dim]
        sequences: Where each sequence's queries and keys start.
        scale: The dot products are multiplied by it.
        causal: Whether to apply a causal mask, in which a sequence's last query is aligned with its last key.
        window: The size of a sliding window, counting the query's own token.
        key_counts: [sequences], int32. If given, each sequence has this many keys from its start, wherever the next
            sequence starts.
    """
    dropout = 0.0
    return_debug_mask = False
    results = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        *sequences,
        dropout,
        causal,
        return_debug_mask,
        scale=scale,
        seqused_k=key_counts,
        **_window_arguments(window),
    )
    return FlashOutput(*results[:4])


def backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: FlashOutput,
    sequences: VarlenSequences,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `query`, `key` and `value`, given the `result` of a causal `forward` with these arguments."""
    dropout = 0.0
    causal = True
    return torch.ops.aten._flash_attention_backward(
        grad_output.contiguous(),
        query,
        key,
        value,
        result.output,
        result.logsumexp,
        *sequences,
        dropout,
        causal,
        result.rng_state,
        result.rng_offset,
        scale=scale,
        **_window_arguments(window),
    )


def _window_arguments(window: int | None) -> dict[str, int]:
    if window is None:
        return {}
    # transformers counts the query's own token in the window, and the kernel does not.
    return {"window_size_left": window - 1, "window_size_right": 0}
