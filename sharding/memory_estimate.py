"""Estimating how much memory a run takes in each rank, from the model's config alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sharding.activation_memory import BF16_BYTES, FLOAT32_BYTES, ActivationMemory
from sharding.models.model_size import ModelSize
from sharding.options import SharderOptions

if TYPE_CHECKING:
    from sharding.sharder import Sharder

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
        return BF16_BYTES if self.bf16 else FLOAT32_BYTES

    @property
    def frozen_bytes(self) -> int:
        """The bytes in which one frozen weight is stored, unless it is quantized."""
        return BF16_BYTES if self.bf16 and self.kind.takes_bf16_weights else FLOAT32_BYTES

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
        tokens: The tokens in a micro-batch, with any kept prompt. Under sequence parallelism, the rank's share.
        scored_tokens: How many of them go through the head at once.
        checkpointing: Whether gradient checkpointing is on.
        kept_scores: The attention scores saved for each token and head: the sequence length, or 0 with a fused kernel.
        rows: The sequences in flight in the built-in sampler, or 0 if that is not used.
        cached_tokens: The tokens in that sampler's KV cache.
        kept_prompt_tokens: How many of `tokens` are of a prompt that is kept for its group's further micro-batches.
    """

    tokens: int
    scored_tokens: int
    checkpointing: bool
    kept_scores: int = 0
    rows: int = 0
    cached_tokens: int = 0
    kept_prompt_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """The bytes on one rank's device, by their use.

    Attributes:
        weights: The policy's weights, with any master weights. Always held.
        reference: The weights of the reference, the reward models and further frozen models. Always held.
        optimizer: AdamW's moments. Always held.
        gradients: The gradients, held during the update.
        activations: The activations and the gathered or cast weights, held during the update.
        sampling: The KV cache, the logits and the gathered or cast weights, held during sampling.
        host: What the offloading flags keep in host memory in its place. It is no part of the peaks.
    """

    weights: float
    reference: float
    optimizer: float
    gradients: float
    activations: float
    sampling: float
    host: float = 0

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
    model: ModelSize,
    reference: ModelSize | None,
    layout: ShardingLayout,
    load: RankLoad,
    frozen: Sequence[ModelSize] = (),
    reward_models: Sequence[ModelSize] = (),
) -> MemoryEstimate:
    """Estimate the memory of one rank.

    Args:
        model: The policy.
        reference: The reference, or None if there is none or it shares the policy's base.
        layout: How the models are sharded and stored.
        load: The sizes of the rank's micro-batch and KV cache.
        frozen: Further frozen models, such as a teacher, which score each micro-batch just before the policy.
        reward_models: Frozen models that score outside the update. Only their weights are counted.
    """
    gradient_bytes = FLOAT32_BYTES * model.trained * layout.share("gradients")
    optimizer_bytes: float = 0
    if layout.options.optim != "sgd":
        optimizer_bytes = _moment_bytes(model, layout.options) * layout.share("optimizer")
    activations = ActivationMemory(model, layout, load)
    activation_bytes = _pass_bytes(activations)
    activation_bytes += sum(ActivationMemory(other, layout, load).prompt_states for other in frozen)
    reference_bytes = _frozen_weight_bytes(reference, layout) if reference else 0
    further_bytes = [_frozen_weight_bytes(other, layout) for other in frozen]
    reward_bytes = [_frozen_weight_bytes(other, layout) for other in reward_models]
    frozen_bytes = reference_bytes + sum(further_bytes) + sum(reward_bytes)

    all_frozen = [other for other in (reference, *frozen, *reward_models) if other]
    host_bytes = activations.on_host + _offloaded_state_bytes(model, all_frozen, layout)
    if layout.options.offload_frozen_models and layout.on_gpu:
        # None is on the device during the policy's passes, and only the further ones while there are gradients.
        before_gradients = max([reference_bytes, *reward_bytes])
        activation_bytes = max(activation_bytes, before_gradients - gradient_bytes, *further_bytes)
        host_bytes += frozen_bytes
        frozen_bytes = 0
    sampling_bytes = _sampling_bytes(model, layout, load)
    if sampling_bytes and layout.kind.separate_masters:  # such a Sharder never frees its gradient buffers
        sampling_bytes += gradient_bytes
    return MemoryEstimate(
        weights=_policy_weight_bytes(model, layout),
        reference=frozen_bytes,
        optimizer=optimizer_bytes,
        gradients=gradient_bytes,
        activations=activation_bytes,
        sampling=sampling_bytes,
        host=host_bytes,
    )


def _offloaded_state_bytes(model: ModelSize, frozen: Sequence[ModelSize], layout: ShardingLayout) -> float:
    """What `--cpu_offload` moves to the host: the shards that a GPU would hold without it."""
    if not (layout.options.cpu_offload and layout.on_gpu):
        return 0

    def state_bytes(layout: ShardingLayout) -> float:
        total = _policy_weight_bytes(model, layout) + FLOAT32_BYTES * model.trained * layout.share("gradients")
        if layout.options.optim != "sgd":
            total += _moment_bytes(model, layout.options) * layout.share("optimizer")
        return total + sum(_frozen_weight_bytes(other, layout) for other in frozen)

    return state_bytes(replace(layout, options=replace(layout.options, cpu_offload=False))) - state_bytes(layout)


def _moment_bytes(model: ModelSize, options: SharderOptions) -> float:
    """AdamW's two moments. Paged ones count in full, as they leave the GPU only at a cost in speed."""
    quantized = model.trained - model.trained_embeddings if options.has_8bit_moments else 0
    return 2 * (_8BIT_MOMENT_BYTES * quantized + FLOAT32_BYTES * (model.trained - quantized))


def _layer_weight_bytes(model: ModelSize, layout: ShardingLayout, unquantized_bytes: int) -> float:
    """All layers' weights, unsharded. With `--load_in_4bit`, their matrices are stored and gathered in 4 bits."""
    if not layout.options.load_in_4bit:
        return unquantized_bytes * model.in_layers
    quantized_bytes = _NESTED_NF4_BYTES if layout.options.use_bnb_nested_quant else _NF4_BYTES
    quantized = model.in_layers - model.unquantized_in_layers
    return quantized_bytes * quantized + unquantized_bytes * model.unquantized_in_layers


def _frozen_weight_bytes(model: ModelSize, layout: ShardingLayout) -> float:
    outside_layers = layout.frozen_bytes * (model.weights - model.in_layers)
    return (outside_layers + _layer_weight_bytes(model, layout, layout.frozen_bytes)) * layout.share("weights")


def _gathered_bytes(model: ModelSize, layout: ShardingLayout, all_layers: bool) -> float:
    """The embeddings and the head, with all layers or else with the running one and the next."""
    layer_bytes = _layer_weight_bytes(model, layout, layout.compute_bytes)
    if not all_layers:
        layer_bytes *= 2 / model.layers
    return layout.compute_bytes * (model.weights - model.in_layers) + layer_bytes


def _policy_weight_bytes(model: ModelSize, layout: ShardingLayout) -> float:
    base_bytes = _frozen_weight_bytes(model, layout) if model.has_adapter else 0
    if layout.kind.separate_masters:
        compute_copy = layout.compute_bytes * layout.share("weights")
        master_copy = FLOAT32_BYTES * layout.share("optimizer")
        return base_bytes + model.trained * (compute_copy + master_copy)
    return base_bytes + FLOAT32_BYTES * model.trained * layout.share("weights")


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
    if layout.options.load_in_4bit:  # a matmul dequantizes its matrix
        total += value_bytes * model.width * model.mlp_width
    if layout.is_split:
        total += _gathered_bytes(model, layout, all_layers=layout.options.reshard_after_forward is False)
        if not model.has_adapter:
            total += (value_bytes + FLOAT32_BYTES) * per_layer  # one layer's gradient before and during its reduction
        return total
    if not layout.bf16 or layout.kind.separate_masters:  # nothing is cast
        return total
    if load.checkpointing and not model.has_adapter:  # only one layer's casts exist at a time
        return total + value_bytes * (outside_layers + per_layer)
    casts = 2 if load.kept_prompt_tokens and not load.checkpointing else 1  # a kept prompt's graph has its own
    return total + casts * value_bytes * model.trained


def _pass_bytes(activations: ActivationMemory) -> float:
    """The most that a forward and backward pass adds to what is always held and to the gradients."""
    model = activations.model
    layout = activations.layout
    in_passing = activations.saved + activations.working
    if layout.is_split:
        outside_layers = model.weights - model.in_layers
        # The embeddings and the head arrive in a buffer of their own, and their gradient leaves in a float32 one.
        in_passing = max(in_passing, activations.saved + layout.compute_bytes * outside_layers)
        if not model.has_adapter:
            in_passing = max(in_passing, FLOAT32_BYTES * outside_layers)
    return in_passing + _temporary_weight_bytes(model, layout, activations.load)


def _sampling_bytes(model: ModelSize, layout: ShardingLayout, load: RankLoad) -> float:
    """The KV cache, the logits, and the unsharded weights in the compute dtype unless the policy holds those anyway."""
    if not load.rows:
        return 0
    value_bytes = layout.compute_bytes
    kv_cache_bytes = 2 * value_bytes * load.cached_tokens * model.layers * model.key_width
    logit_bytes = 16 * load.rows * model.vocabulary
    total = kv_cache_bytes + logit_bytes
    if layout.is_split:
        return total + _gathered_bytes(model, layout, all_layers=layout.options.gather_for_generation)
    if layout.bf16 and not layout.kind.separate_masters:
        return total + value_bytes * model.trained
    return total
