"""FlashAttention over sequences of any lengths, as torch ships it. It keeps its scores in float32.

Tensors are [tokens, heads, dim]. Lengths are data, so a new length needs no compilation and no new CUDA graph.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.attention import Reach, Scoring


class Sequences(NamedTuple):
    """Which queries read which keys. The tensors are int32."""

    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor  # [sequences + 1]
    most_queries: int
    most_keys: int


class Result(NamedTuple):
    output: Tensor  # [queries, heads, dim]
    logsumexp: Tensor  # [heads, queries], of the scores
    rng_state: Tensor  # without dropout these two mean nothing, but backward wants them
    rng_offset: Tensor


def takes(query: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> bool:
    """Whether the kernel exists for such a layer."""
    dim = query.shape[-1]
    knows_the_rule = reach.is_causal or bool(reach.window)
    has_the_shape = dim == value.shape[-1] and dim in range(8, 257, 8)
    return query.dtype == torch.bfloat16 and not scoring.softcap and knows_the_rule and has_the_shape


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    scale: float,
    causal: bool,
    window: int | None = None,
    key_counts: Tensor | None = None,
) -> Result:
    """With `causal`, a sequence's last query goes with its last key.

    With `key_counts`, a sequence has that many keys from its start, wherever the next one starts.
    """
    results = torch.ops.aten._flash_attention_forward(
        query, key, value, *sequences, 0.0, causal, False, scale=scale, seqused_k=key_counts, **_window(window)
    )
    return Result(*results[:4])


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Result,
    sequences: Sequences,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, after a causal `forward`."""
    tensors = (gradient.contiguous(), query, key, value, result.output, result.logsumexp)
    return torch.ops.aten._flash_attention_backward(
        *tensors, *sequences, 0.0, True, result.rng_state, result.rng_offset, scale=scale, **_window(window)
    )


def _window(size: int | None) -> dict[str, int]:
    """transformers counts the token itself in its window, and the kernel does not."""
    return {} if size is None else {"window_size_left": size - 1, "window_size_right": 0}
