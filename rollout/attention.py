"""The hook by which a Hugging Face model's attention follows a layout of our own, such as a packed row.

transformers asks the attention implementation for a mask, and hands whatever it gets to each layer. We answer with a
`Reach`, which carries the layout and the model's own rule for that kind of layer (causal, sliding, chunked). No mask
over the whole row is ever built, and no window has to be guessed from a configuration.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from einops import repeat
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

NAME = "policy_zoo"
_HARMLESS_ARGUMENTS = {"dropout", "position_ids", "sliding_window", "use_cache", "cache_position"}


class Unsupported(Exception):
    """The model does something that the fast path does not handle."""


@dataclass(frozen=True)
class Scoring:
    """How a layer turns a query's product with a key into a score."""

    scale: float
    softcap: float | None

    def __call__(self, products: Tensor) -> Tensor:
        scores = products * self.scale
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores


@dataclass
class Reach:
    """Which positions a kind of layer may attend to, during one forward pass."""

    layout: Layout
    rule: Callable[..., Tensor]
    window: int | None = None  # if the rule is causal within so many tokens, the query's own among them
    masks: dict[Any, Any] = field(default_factory=dict)  # for the layout to keep masks from one layer to the next

    @property
    def is_causal(self) -> bool:
        return self.rule is causal_mask_function

    def is_causal_within(self, length: int) -> bool:
        """Whether it is plainly causal for texts of up to this length."""
        return self.is_causal or (self.window is not None and length <= self.window)

    def allowed(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        zero = query_positions.new_zeros(())
        return self.rule(zero, zero, query_positions, key_positions)


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        """From [1, heads, tokens, dim] each to [1, tokens, heads, dim]."""


_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


def forward(lm: Any, layout: Layout, ids: Tensor, positions: Tensor, **options: Any) -> Any:
    """Run one row of tokens through a model whose attention implementation is `NAME`."""
    token = _layout.set(layout)
    try:
        # Without an attention mask, transformers would take each restart of the positions for a separate text.
        ids = ids[None]
        return lm(
            input_ids=ids, position_ids=positions[None], attention_mask=torch.ones_like(ids), use_cache=False, **options
        )
    finally:
        _layout.reset(token)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """On Hopper, SDPA prefers cuDNN, which plans anew for each shape. The switch is global, so recomputation obeys."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    # Not -inf, which turns a padding token that may see nothing into NaN.
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """Attention over [batch, heads, tokens, dim], with an additive mask, or causal without one."""
    # On a GPU, shared key heads with a mask would get the kernel that keeps every score.
    if scoring.softcap or query.is_cuda:
        key, value = (repeat(x, "b h t d -> b (h r) t d", r=query.shape[1] // x.shape[1]) for x in (key, value))
    if not scoring.softcap:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=not query.is_cuda
        )
    with torch.autocast(query.device.type, enabled=False):  # large scores lose their differences in bf16
        scores = scoring(query.float() @ key.float().mT)
    if mask is None:
        mask = additive(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), scores.dtype)
    return (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _mask(**arguments: Any) -> Any:
    if (layout := _layout.get()) is None:  # an ordinary call, such as `generate` in a user's reward function
        return sdpa_mask(**arguments | {"allow_is_causal_skip": False})
    if arguments.get("use_vmap"):
        raise Unsupported("its attention mask depends on more than positions")
    size = arguments.get("local_size")  # of a window, or of a chunk
    is_sliding = size == getattr(arguments.get("config"), "sliding_window", None)
    return Reach(layout, arguments["mask_function"], size if is_sliding else None)


@torch.compiler.disable  # a layout is Python, and another for each micro-batch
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
    given = {name for name, argument in arguments.items() if argument is not None and not name.startswith("output_")}
    if unknown := given - _HARMLESS_ARGUMENTS:
        raise Unsupported(f"its attention takes {', '.join(sorted(unknown))}")
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap)
    query, key = query.to(value.dtype), key.to(value.dtype)  # under bf16, rotary embeddings leave them in float32
    if isinstance(attention_mask, Reach):
        return attention_mask.layout.attend(query, key, value, attention_mask, scoring), None
    if attention_mask is None or attention_mask.dtype != torch.bool:
        raise Unsupported("it builds its own attention mask")
    return attend(query, key, value, additive(attention_mask, value.dtype), scoring).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
