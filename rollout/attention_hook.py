"""An attention implementation for transformers that hands each layer's attention to our own code.

This is how an unmodified Hugging Face model runs on packed sequences, or on our KV cache. In a forward pass,
transformers asks the implementation for a mask, and passes whatever it gets to each layer. We return an
`AttentionMaskSpec` in place of a tensor. It holds the layout of the tokens, and the model's own mask function for that
kind of layer (causal, sliding window or chunked). So no mask over all pairs of tokens is ever built, and no window has
to be guessed from a config.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from einops import repeat
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

ATTN_IMPLEMENTATION = "policy_zoo"  # what to give to a model's `set_attn_implementation`
_IGNORED_ARGUMENTS = {"dropout", "position_ids", "sliding_window", "use_cache", "cache_position"}


class FastPathUnsupported(Exception):
    """The model does something that a fast path does not handle. The message is a clause that says what."""


@dataclass(frozen=True)
class AttentionScaling:
    """How a layer turns query-key dot products into attention scores: multiply by `scale`, then apply `softcap`."""

    scale: float
    softcap: float | None

    def __call__(self, dot_products: Tensor) -> Tensor:
        scores = dot_products * self.scale
        if self.softcap:
            return (scores / self.softcap).tanh() * self.softcap
        return scores


@dataclass
class AttentionMaskSpec:
    """What one kind of layer may attend to during one forward pass. Layers get it in place of a mask tensor.

    Attributes:
        layout: How the tokens are arranged. It computes the attention.
        mask_function: transformers' function from (batch, head, query position, key position) to whether that pair is
            allowed.
        window: The size of a sliding window, counting the query's own token. None if the layer has none.
        cache: Where a kernel keeps its masks and indices, so that the layers of this kind share them.
    """

    layout: AttentionLayout
    mask_function: Callable[..., Tensor]
    window: int | None = None
    cache: dict[Any, Any] = field(default_factory=dict)

    @property
    def is_causal(self) -> bool:
        """Whether a token attends to all earlier tokens of its sequence, with no window or chunks."""
        return self.mask_function is causal_mask_function

    def is_causal_within(self, length: int) -> bool:
        """Whether the mask equals the causal mask for sequences of up to `length` tokens."""
        return self.is_causal or (self.window is not None and length <= self.window)

    def allowed(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Whether each query may attend to each key. The two tensors are broadcast against each other."""
        zero = query_positions.new_zeros(())  # the batch and the head, which the mask does not depend on
        return self.mask_function(zero, zero, query_positions, key_positions)


class AttentionLayout(Protocol):
    """An arrangement of several sequences in one row of tokens, which knows how to compute attention over them."""

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        """The attention of one layer's `module`, from inputs of [1, heads, tokens, dim] to [1, tokens, heads, dim]."""


_current_layout: ContextVar[AttentionLayout | None] = ContextVar("layout", default=None)


def forward(lm: Any, layout: AttentionLayout, ids: Tensor, positions: Tensor, **options: Any) -> Any:
    """Run the model on one row of tokens, with `layout` computing its attention.

    Args:
        lm: A model whose attention implementation is `ATTN_IMPLEMENTATION`.
        layout: How the tokens are arranged.
        ids: The token ids, [tokens].
        positions: Each token's position in its own sequence, [tokens].
        options: More arguments for the model's forward.
    """
    previous = _current_layout.set(layout)
    try:
        ids = ids[None]
        # Without an attention mask, transformers would treat each restart of the positions as a separate sequence.
        return lm(
            input_ids=ids, position_ids=positions[None], attention_mask=torch.ones_like(ids), use_cache=False, **options
        )
    finally:
        _current_layout.reset(previous)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Turn off SDPA's cuDNN back end, which SDPA prefers on Hopper and which builds a new plan for each shape.

    The switch is global, so it also holds while gradient checkpointing recomputes a layer.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into one that is added to the scores: 0 where `allowed`, and very negative elsewhere."""
    # Not -inf, which gives NaN for a padding token that may attend to nothing.
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: AttentionScaling
) -> Tensor:
    """Ordinary attention over [batch, heads, tokens, dim]. `mask` is additive, and None means causal."""
    # On a GPU, grouped-query attention with a mask would get SDPA's math kernel, which stores every score.
    if scaling.softcap or query.is_cuda:
        key = _repeat_heads(key, query.shape[1])
        value = _repeat_heads(value, query.shape[1])
    if not scaling.softcap:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scaling.scale, enable_gqa=not query.is_cuda
        )

    with torch.autocast(query.device.type, enabled=False):  # bf16 would round away the differences of large scores
        scores = scaling(query.float() @ key.float().mT)  # [batch, heads, queries, keys]
    if mask is None:
        mask = additive_mask(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), scores.dtype)
    return (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    """Repeat each key or value head, so that there are `heads` of them."""
    return repeat(states, "b h t d -> b (h r) t d", r=heads // states.shape[1])


def _make_mask(**arguments: Any) -> Any:
    """What transformers calls to build the mask for one kind of layer."""
    layout = _current_layout.get()
    if layout is None:  # an ordinary call of the model, such as `generate` in a user's reward function
        return sdpa_mask(**arguments | {"allow_is_causal_skip": False})
    if arguments.get("use_vmap"):
        raise FastPathUnsupported("its attention mask depends on more than positions")
    local_size = arguments.get("local_size")  # of a sliding window, or of a chunk
    is_sliding = local_size == getattr(arguments.get("config"), "sliding_window", None)
    return AttentionMaskSpec(layout, arguments["mask_function"], window=local_size if is_sliding else None)


@torch.compiler.disable  # a layout is a Python object, and each micro-batch has a new one
def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """What transformers calls for each layer's attention. It expects the output and the attention weights."""
    given = {name for name, argument in arguments.items() if argument is not None and not name.startswith("output_")}
    unknown = given - _IGNORED_ARGUMENTS
    if unknown:
        raise FastPathUnsupported(f"its attention takes {', '.join(sorted(unknown))}")

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer_scaling = AttentionScaling(scale, softcap)
    # Under bf16 autocast, rotary embeddings leave these two in float32.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    if isinstance(attention_mask, AttentionMaskSpec):
        return attention_mask.layout.attend(module, query, key, value, attention_mask, layer_scaling), None

    if attention_mask is None or attention_mask.dtype != torch.bool:
        raise FastPathUnsupported("it builds its own attention mask")
    output = dense_attention(query, key, value, additive_mask(attention_mask, value.dtype), layer_scaling)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTN_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(ATTN_IMPLEMENTATION, _make_mask)
