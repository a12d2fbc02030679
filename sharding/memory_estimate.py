"""Estimating how much memory a run takes in each rank, from the model's config alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sharding.models.model_size import ModelSize
from sharding.options import SharderOptions

if TYPE_CHECKING:
    from sharding.sharder import Sharder

_FLOAT32_BYTES = 4
_BF16_BYTES = 2
_NF4_BYTES = 0.5625  # 4 bits, and a float32 scale for each 64 weights
_NESTED_NF4_BYTES = 0.516  # the same with 8-bit scales
_8BIT_MOMENT_BYTES = 1 + 4 / 256  # 8 bits, and a float32 scale for each 256 values


@dataclass(frozen=True)
class ShardingLayout:
    """How a run holds its models, as far as that affects memory.

    Attributes:
        kind: The Sharder's class.
        options: The Sharder's options.
        ranks: The number of ranks.
        bf16: Whether forward passes compute in bf16.
        on_gpu: Whether the device is a GPU.
    """

    kind: type[Sharder]
    options: SharderOptions
    ranks: int
    bf16: bool
    on_gpu: bool

    @classmethod
    def of(cls, sharder: Sharder) -> ShardingLayout:
        """The layout of an existing `sharder`."""
        on_gpu = sharder.ranks.device.type == "cuda"
        return cls(type(sharder), sharder.options, sharder.ranks.size, sharder.bf16, on_gpu)

    @property
    def is_split(self) -> bool:
        """Whether the weights are sharded."""
        return "weights" in self.kind.splits

    @property
    def compute_bytes(self) -> int:
        """The bytes of one value in the compute dtype."""
        return _BF16_BYTES if self.bf16 else _FLOAT32_BYTES

    @property
    def frozen_bytes(self) -> int:
        """The bytes in which one frozen weight is stored, unless it is quantized."""
        return _BF16_BYTES if self.bf16 and self.kind.takes_bf16_weights else _FLOAT32_BYTES

    def share(self, part: str) -> float:
        """The fraction of `part` ("weights", "gradients" or "optimizer") that is on one rank's device."""
        if part not in self.kind.splits:
            return 1
        if self.options.cpu_offload and self.on_gpu:
            return 0
        return 1 / (self.options.shard_group_size or self.ranks)


@dataclass(frozen=True, kw_only=True)
class RankLoad:
    """What a rank works on at one time.

    Attributes:
        tokens: The tokens in a micro-batch.
        scored_tokens: How many of them go through the head at once.
        checkpointing: Whether gradient checkpointing is on.
        kept_scores: The attention scores saved for each token and head: the sequence length, or 0 with a fused kernel.
        rows: The sequences in flight in the built-in sampler, or 0 if that is not used.
        cached_tokens: The tokens in that sampler's KV cache.
    """

    tokens: int
    scored_tokens: int
    checkpointing: bool
    kept_scores: int = 0
    rows: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """The bytes on one rank's device, by their use.

    Attributes:
        weights: The policy's weights, with any master weights. Always held.
        reference: The reference's weights. Always held.
        optimizer: AdamW's moments. Always held.
        gradients: The gradients, held during the update.
        activations: The activations and the gathered or cast weights, held during the update.
        sampling: The KV cache, the logits and the gathered or cast weights, held during sampling.
    """

    weights: float
    reference: float
    optimizer: float
    gradients: float
    activations: float
    sampling: float

    @property
    def update_peak(self) -> float:
        """The most bytes held during the update."""
        return self.weights + self.reference + self.optimizer + self.gradients + self.activations

    @property
    def sampling_peak(self) -> float:
        """The most bytes held during sampling."""
        return self.weights + self.reference + self.optimizer + self.sampling

    @property
    def peak(self) -> float:
        """The most bytes held at any time. Sampling and the update take turns."""
        return max(self.update_peak, self.sampling_peak)


def estimate_memory(
    model: ModelSize, reference: ModelSize | None, layout: ShardingLayout, load: RankLoad
) -> MemoryEstimate:
    """Estimate the memory of one rank. Reward models are not counted.

    Args:
        model: The policy.
        reference: The reference, or None if there is none or it shares the policy's base.
        layout: How the models are sharded and stored.
        load: The sizes of the rank's micro-batch and KV cache.
    """
    gradient_bytes = _FLOAT32_BYTES * model.trained * layout.share("gradients")
    optimizer_bytes: float = 0
    if layout.options.optim != "sgd":
        optimizer_bytes = _moment_bytes(model, layout.options) * layout.share("optimizer")
    activation_bytes = _activation_bytes(model, layout, load) + _temporary_weight_bytes(model, layout, load)
    reference_bytes = _frozen_weight_bytes(reference, layout) if reference else 0
    if layout.options.offload_frozen_models and layout.on_gpu:
        # The reference is on the device only while there are no gradients or activations.
        activation_bytes = max(activation_bytes, reference_bytes - gradient_bytes)
        reference_bytes = 0
    sampling_bytes = _sampling_bytes(model, layout, load)
    if sampling_bytes and layout.kind.separate_masters:  # such a Sharder never frees its gradient buffers
        sampling_bytes += gradient_bytes
    return MemoryEstimate(
        weights=_policy_weight_bytes(model, layout),
        reference=reference_bytes,
        optimizer=optimizer_bytes,
        gradients=gradient_bytes,
        activations=activation_bytes,
        sampling=sampling_bytes,
    )


def _moment_bytes(model: ModelSize, options: SharderOptions) -> float:
    """AdamW's two moments. Paged ones count in full, as they leave the GPU only at a cost in speed."""
    quantized = model.trained - model.trained_embeddings if options.has_8bit_moments else 0
    return 2 * (_8BIT_MOMENT_BYTES * quantized + _FLOAT32_BYTES * (model.trained - quantized))


def _frozen_weight_bytes(model: ModelSize, layout: ShardingLayout) -> float:
    bytes_per_layer_weight: float = layout.frozen_bytes
    if layout.options.load_in_4bit:
        bytes_per_layer_weight = _NESTED_NF4_BYTES if layout.options.use_bnb_nested_quant else _NF4_BYTES
    outside_layers = model.weights - model.in_layers
    total = bytes_per_layer_weight * model.in_layers + layout.frozen_bytes * outside_layers
    return total * layout.share("weights")


def _policy_weight_bytes(model: ModelSize, layout: ShardingLayout) -> float:
    base_bytes = _frozen_weight_bytes(model, layout) if model.has_adapter else 0
    if layout.kind.separate_masters:
        compute_copy = layout.compute_bytes * layout.share("weights")
        master_copy = _FLOAT32_BYTES * layout.share("optimizer")
        return base_bytes + model.trained * (compute_copy + master_copy)
    return base_bytes + _FLOAT32_BYTES * model.trained * layout.share("weights")


def _temporary_weight_bytes(model: ModelSize, layout: ShardingLayout, load: RankLoad) -> float:
    """The weights that are gathered or cast during the update, and the gradients that are not yet accumulated."""
    value_bytes = layout.compute_bytes
    outside_layers = model.weights - model.in_layers
    per_layer = model.in_layers / model.layers
    total = 0.0
    if not model.has_adapter or model.adapter_trains_head:
        total += value_bytes * model.vocabulary * model.width  # the head's gradient
    # peft adds the adapter to a copy of each targeted parameter, which is saved for the backward pass.
    total += value_bytes * model.targeted_parameters / (model.layers if load.checkpointing else 1)
    if layout.is_split:
        gathered = 2 * per_layer  # the running layer and the next
        if layout.options.reshard_after_forward is False:
            gathered = model.in_layers
        total += value_bytes * (outside_layers + gathered)
        if not model.has_adapter:
            total += (value_bytes + _FLOAT32_BYTES) * per_layer  # one layer's gradient before and during its reduction
        return total
    if not layout.bf16 or layout.kind.separate_masters:  # nothing is cast
        return total
    if load.checkpointing and not model.has_adapter:  # only one layer's casts exist at a time
        return total + value_bytes * (outside_layers + per_layer)
    return total + value_bytes * model.trained


def _activation_bytes(model: ModelSize, layout: ShardingLayout, load: RankLoad) -> float:
    """What the layers save for backward, plus the larger of the head's and one layer's working memory."""
    saved, working = _layer_bytes_per_token(model, layout, load)
    bytes_per_logit = _FLOAT32_BYTES
    if layout.bf16:
        bytes_per_logit += _BF16_BYTES
    if layout.on_gpu:  # a GPU holds all of a chunk's log-probs too, while a CPU computes a few rows at a time
        bytes_per_logit += _FLOAT32_BYTES
    head_bytes = bytes_per_logit * load.scored_tokens * model.vocabulary
    return load.tokens * model.layers * saved + max(head_bytes, load.tokens * working)


def _layer_bytes_per_token(model: ModelSize, layout: ShardingLayout, load: RankLoad) -> tuple[int, int]:
    """For one token and layer: the bytes saved until the backward pass, and the bytes needed only during it."""
    value_bytes = layout.compute_bytes
    fast_kernels = layout.options.fast_kernels
    attention_values = 2 * model.query_width + 2 * model.key_width  # queries, outputs, keys and values
    norm_inputs = 2 * model.width
    if model.has_qk_norm:
        norm_inputs += model.query_width + model.key_width
    score_bytes = 12 * model.heads * load.kept_scores  # the attention scores before and after the softmax

    # A norm saves its input, and the next linear layer saves the norm's output. The gated MLP saves four tensors.
    all_activations = value_bytes * (norm_inputs + 2 * model.width + attention_values + 4 * model.mlp_width)
    if not (layout.on_gpu and fast_kernels):  # a norm that is not fused also saves a float32 copy
        all_activations += _FLOAT32_BYTES * norm_inputs
    dora_bytes = 2 * value_bytes * model.dora_width  # it saves the base's output and the adapter's
    all_activations += score_bytes + dora_bytes
    mlp_gradients = 2 * value_bytes * model.mlp_width

    if load.checkpointing:  # only the layer's input is saved, and the backward pass recomputes the rest
        return value_bytes * model.width, mlp_gradients + all_activations
    checkpoints_selectively = fast_kernels and not (layout.on_gpu or layout.bf16 or layout.is_split)
    if checkpoints_selectively:
        saved_values = norm_inputs + attention_values + 2 * model.mlp_width
        return value_bytes * saved_values + score_bytes + dora_bytes, mlp_gradients
    return all_activations, mlp_gradients


def _sampling_bytes(model: ModelSize, layout: ShardingLayout, load: RankLoad) -> float:
    """The KV cache, the logits, and the unsharded weights in the compute dtype unless the policy holds those anyway."""
    if not load.rows:
        return 0
    value_bytes = layout.compute_bytes
    kv_cache_bytes = 2 * value_bytes * load.cached_tokens * model.layers * model.key_width
    logit_bytes = 16 * load.rows * model.vocabulary
    total = kv_cache_bytes + logit_bytes
    if layout.is_split:
        outside_layers = model.weights - model.in_layers
        gathered = 2 * model.in_layers / model.layers  # the running layer and the next
        if layout.options.gather_for_generation:
            gathered = model.in_layers
        return total + value_bytes * (outside_layers + gathered)
    if layout.bf16 and not layout.kind.separate_masters:
        return total + value_bytes * model.trained
    return total
