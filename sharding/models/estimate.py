"""How much memory a run will take in each rank, from the model's configuration alone."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM

from sharding.errors import UserError, first_line
from sharding.models.loading import add_adapter

if TYPE_CHECKING:
    from sharding.base import Sharder

_HEAD_BYTES = 4 << 27  # a few copies of one chunk of logits


def estimate_memory(
    config: Any, sharder: Sharder, reference: bool, tokens: int, cached_tokens: int
) -> dict[str, float]:
    """Bytes by their use. `tokens` are those of a micro-batch, and `cached_tokens` those in flight when sampling."""
    options, text = sharder.options, config.get_text_config()
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    except ValueError as error:
        raise UserError(f"That is no causal language model: {first_line(error)}\nCheck --model.") from error
    whole = trained = model.num_parameters()
    if options.lora:
        with torch.device("meta"):
            trained = sum(w.numel() for w in add_adapter(model, options.lora).parameters() if w.requires_grad)

    def share(part: str) -> float:
        return 1 / (options.shard_group_size or sharder.ranks.size) if part in sharder.splits else 1

    width, layers, size = text.hidden_size, getattr(text, "num_hidden_layers", 1), 2 if sharder.bf16 else 4
    layer = (12 * width + 4 * (getattr(text, "intermediate_size", None) or 4 * width)) * size
    heads = getattr(text, "num_attention_heads", 1)
    keys = (getattr(text, "num_key_value_heads", None) or heads) * (getattr(text, "head_dim", None) or width // heads)
    weights = whole * (0.6 if options.load_in_4bit else 4) * share("weights")
    return {
        "weights": weights,
        "reference": weights * reference,
        "gradients": 4 * trained * share("gradients"),
        "optimizer": 8 * trained * share("optimizer") * (options.optim == "adamw"),
        "activations": tokens * (layer + layers * (4 * width if sharder.recompute else layer)) + _HEAD_BYTES,
        "sampling": 2 * cached_tokens * layers * keys * size
        + 4 * whole * bool(cached_tokens and options.gather_for_generation and share("weights") < 1),
    }
