"""The least that a decode step has to read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

BF16_BYTES = 2


@dataclass(frozen=True)
class Decoding:
    """One step's sampling."""

    seconds: float  # without the prefill
    steps: int  # forward passes
    groups: list[tuple[int, list[int]]]  # a prompt's length, and its samples' lengths

    @property
    def cached_tokens_read(self) -> int:
        """Over all steps. A prompt is read once a step for as long as any of its samples goes on."""
        total = 0
        for prompt, samples in self.groups:
            steps = [length - 1 for length in samples]  # the prefill gives each sample's first token
            total += prompt * max(steps)
            total += sum(count * (count + 1) // 2 for count in steps)
        return total

    def bytes_read(self, config: Any) -> int:
        """Over all steps, for a model of this configuration, with weights and cache in bf16."""
        per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim  # keys and values
        return BF16_BYTES * (self.steps * weights_read(config) + self.cached_tokens_read * per_token)


def weights_read(config: Any) -> int:
    """The layers and the head. Of the embedding, a step reads only a few rows."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        lm = AutoModelForCausalLM.from_config(config)
    if config.tie_word_embeddings:
        return lm.num_parameters()
    return lm.num_parameters(exclude_embeddings=True)
