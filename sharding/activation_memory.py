"""The part of the memory estimate that grows with a micro-batch's tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sharding.activations.activation_limits import OFFLOAD_RESIDENT_LAYERS, mlp_tile_tokens

if TYPE_CHECKING:
    from sharding.memory_estimate import RankLoad, ShardingLayout
    from sharding.models.model_size import ModelSize

FLOAT32_BYTES = 4
BF16_BYTES = 2


@dataclass(frozen=True)
class ActivationMemory:
    """The bytes of the activations of `model` in one rank of `layout`, while it works on `load`."""

    model: ModelSize
    layout: ShardingLayout
    load: RankLoad

    @property
    def saved(self) -> float:
        """What waits on the device for the backward pass."""
        layers = self.model.layers
        if self._offloads:
            layers = min(layers, OFFLOAD_RESIDENT_LAYERS)
        return layers * self._saved_in_a_layer + self._kept_prompt

    @property
    def on_host(self) -> float:
        """What waits in pinned host memory."""
        return self.model.layers * self._saved_in_a_layer if self._offloads else 0

    @property
    def working(self) -> float:
        """What the head or one layer needs while it runs, whichever is more."""
        return max(self._head_working, self._layer_working)

    @property
    def prompt_states(self) -> float:
        """The keys and values of a kept prompt, in all layers."""
        return self.layout.compute_bytes * self.model.layers * self._prompt_values_in_a_layer

    @property
    def _kept_prompt(self) -> float:
        gradient_sums = FLOAT32_BYTES * self.model.layers * self._prompt_values_in_a_layer
        return self.prompt_states + gradient_sums

    @property
    def _prompt_values_in_a_layer(self) -> int:
        return 2 * self._attended_widths[1] * self.load.kept_prompt_tokens

    @property
    def _offloads(self) -> bool:
        return self.layout.options.activation_offloading and self.layout.on_gpu

    @property
    def _has_fused_norms(self) -> bool:
        return self.layout.on_gpu and self.layout.options.fast_kernels

    @property
    def _tile_tokens(self) -> int:
        """The most tokens that go through the MLP at once."""
        layout = self.layout
        options = layout.options
        may_tile = self.model.has_dense_mlps and (self.load.checkpointing or options.activation_offloading)
        is_compiled_whole = options.torch_compile and layout.kind.lockstep and not layout.is_split
        if not may_tile or is_compiled_whole:
            return self.load.tokens
        return min(self.load.tokens, mlp_tile_tokens(self.model.mlp_width, layout.on_gpu))

    @property
    def _is_tiled(self) -> bool:
        return self._tile_tokens < self.load.tokens

    @property
    def _attended_widths(self) -> tuple[int, int]:
        """The widths of the queries and of the keys that a rank attends with, for each of its own tokens.

        Under sequence parallelism it has all ranks' tokens for some of the heads, and ranks may need the same key head.
        """
        model = self.model
        ranks = self.layout.options.sequence_parallel_size
        head_dim = model.query_width // model.heads
        key_heads = model.key_width // head_dim
        own_query_heads = math.ceil(model.heads / ranks)
        # At worst, the first of its query heads is the last of a key head's.
        own_key_heads = min(key_heads, 1 + math.ceil((own_query_heads - 1) * key_heads / model.heads))
        if model.heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0):
            own_key_heads = math.ceil(key_heads / ranks)
        return ranks * own_query_heads * head_dim, ranks * own_key_heads * head_dim

    @property
    def _saved_in_a_layer(self) -> float:
        if self.load.checkpointing:  # only the layer's input, from which the backward pass recomputes the rest
            return self.load.tokens * self.layout.compute_bytes * self.model.width
        return self._layer_activations

    @property
    def _layer_activations(self) -> float:
        """What a layer's forward pass leaves for its backward pass."""
        model = self.model
        layout = self.layout
        value_bytes = layout.compute_bytes
        fast_kernels = layout.options.fast_kernels
        query_width, key_width = self._attended_widths

        values = 2 * query_width + 2 * key_width  # attention's queries, outputs, keys and values
        if layout.options.sequence_parallel_size > 1:
            values += model.query_width  # its outputs again, after the all-to-all
        values += 2 * model.dora_width  # DoRA saves the base's output and the adapter's
        norm_inputs = 2 * model.width
        if model.has_qk_norm:
            norm_inputs += model.query_width + model.key_width
        values += norm_inputs
        other_bytes = 12 * model.heads * self.load.kept_scores  # the attention scores before and after the softmax

        mlp_tensors = 2
        checkpoints_selectively = fast_kernels and not (layout.on_gpu or layout.bf16 or layout.is_split)
        if self.load.checkpointing or not checkpoints_selectively:
            mlp_tensors = 4
            values += 2 * model.width  # the linear layer after a norm saves the norm's output
            if not self._has_fused_norms:  # such a norm also saves a float32 copy
                other_bytes += FLOAT32_BYTES * norm_inputs
        if not self._is_tiled:
            values += mlp_tensors * model.mlp_width
        prepended_prompt = value_bytes * self._prompt_values_in_a_layer  # the completions attend to a copy
        return self.load.tokens * (value_bytes * values + other_bytes) + prepended_prompt

    @property
    def _layer_working(self) -> float:
        model = self.model
        tokens = self.load.tokens
        value_bytes = self.layout.compute_bytes
        recomputed = self._layer_activations if self.load.checkpointing else 0
        mlp_tensor = value_bytes * self._tile_tokens * model.mlp_width
        if not self._is_tiled:  # the MLP's tensors are freed before the rest of the backward pass, which needs less
            return recomputed + 2 * mlp_tensor
        in_mlp = 6 * mlp_tensor + value_bytes * tokens * model.width  # 4 activations, 2 gradients, and the tiles' cat
        in_attention = tokens * (self._attention_gradients + value_bytes * model.width)  # with the residual's gradient
        in_norm = 0 if self._has_fused_norms else 5 * FLOAT32_BYTES * tokens * model.width
        return recomputed + max(in_mlp, in_attention, in_norm)

    @property
    def _attention_gradients(self) -> int:
        """The bytes for each token in attention's backward pass."""
        value_bytes = self.layout.compute_bytes
        query_width, key_width = self._attended_widths
        if not self.layout.on_gpu:  # the output's gradient, and the inputs' for a block and in sum
            return value_bytes * (3 * query_width + 4 * key_width)
        # FlashAttention sums the queries' gradient in float32, and makes the keys' and values' for each query head.
        # It is given copies of the keys and values, whose gradients are summed in float32.
        return (4 * value_bytes + FLOAT32_BYTES) * query_width + (4 * value_bytes + 2 * FLOAT32_BYTES) * key_width

    @property
    def _head_working(self) -> float:
        bytes_per_logit = FLOAT32_BYTES
        if self.layout.bf16:
            bytes_per_logit += BF16_BYTES
        if self.layout.on_gpu:  # a GPU holds all of a chunk's log-probs too, while a CPU computes a few rows at a time
            bytes_per_logit += FLOAT32_BYTES
        # The last norm's input and output, the scored tokens' copy of that, and its gradient.
        hidden_bytes = 4 * self.layout.compute_bytes * self.load.tokens * self.model.width
        return hidden_bytes + bytes_per_logit * self.load.scored_tokens * self.model.vocabulary
