"""How much memory a run will take in each rank, from the model's configuration alone."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM

from sharding.errors import UserError, first_line
from sharding.models.layers import find_layers
from sharding.models.loading import add_adapter
from sharding.options import Lora, Options

if TYPE_CHECKING:
    from sharding.base import Sharder

_NF4_BYTES = 0.5625  # 4 bits, and a float32 scale for each 64 weights


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """Counts of weights, and the widths of a layer."""

    weights: int  # without an adapter
    trained: int
    has_adapter: bool
    in_layers: int
    layers: int
    vocabulary: int
    width: int
    mlp_width: int  # of all the experts that a token goes through
    heads: int
    query_width: int
    key_width: int
    has_qk_norm: bool

    @classmethod
    def of(cls, config: Any, lora: Lora | None = None) -> ModelSize:
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        except ValueError as error:
            raise UserError(f"That is no causal language model: {first_line(error)}\nCheck --model.") from error
        text = config.get_text_config()
        if not hasattr(text, "hidden_size"):
            raise UserError(f"A {config.model_type} model has no hidden_size to estimate from.\nRun without --check.")
        heads = _largest(text, "num_attention_heads") or 1
        head_dim = _largest(text, "head_dim") or text.hidden_size // heads
        mlp_width = _largest(text, "intermediate_size") or 4 * text.hidden_size
        experts = _largest(text, "num_experts_per_tok")
        if experts:
            mlp_width = experts * (_largest(text, "moe_intermediate_size") or mlp_width)
        sizes = {
            "weights": model.num_parameters(),
            "in_layers": sum(x.numel() for x in {x for layer in find_layers(model) for x in layer.parameters()}),
            "layers": getattr(text, "num_hidden_layers", 1),
            "vocabulary": text.vocab_size,
            "width": text.hidden_size,
            "mlp_width": mlp_width,
            "heads": heads,
            "query_width": heads * head_dim,
            "key_width": (_largest(text, "num_key_value_heads") or heads) * head_dim,
            "has_qk_norm": any(name.endswith("q_norm") for name, _ in model.named_modules()),
        }
        if lora:
            with torch.device("meta"):
                model = add_adapter(model, lora)
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        return cls(**sizes, trained=trained, has_adapter=bool(lora))


def _largest(config: Any, name: str) -> int:
    """A size that may differ from layer to layer, or 0 if the config has none."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = [getattr(layer, name, None) or 0 for layer in layers]
    return max(max(value) if isinstance(value, list | tuple) else value for value in values)


@dataclass(frozen=True)
class Layout:
    """How a run holds its models."""

    kind: type[Sharder]
    options: Options
    ranks: int
    bf16: bool
    on_gpu: bool

    @classmethod
    def of(cls, sharder: Sharder) -> Layout:
        return cls(
            type(sharder), sharder.options, sharder.ranks.size, sharder.bf16, sharder.ranks.device.type == "cuda"
        )

    @property
    def is_split(self) -> bool:
        return "weights" in self.kind.splits

    @property
    def compute_bytes(self) -> int:
        return 2 if self.bf16 else 4

    @property
    def frozen_bytes(self) -> int:
        return 2 if self.bf16 and self.kind.takes_bf16_weights else 4

    def share(self, part: str) -> float:
        """How much of the weights, the gradients or the optimizer's state is on one rank's device."""
        if part not in self.kind.splits:
            return 1
        if self.options.cpu_offload and self.on_gpu:
            return 0
        return 1 / (self.options.shard_group_size or self.ranks)


@dataclass(frozen=True, kw_only=True)
class Load:
    """What a rank works on at one time."""

    tokens: int  # in a micro-batch
    scored_tokens: int  # those of them that go through the head at once
    checkpointing: bool
    kept_scores: int = 0  # for each token and head, by attention that no fused kernel takes
    rows: int = 0  # in flight in the built-in sampler
    cached_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Bytes by their use. The first three are always held. Sampling and the update take turns."""

    weights: float
    reference: float
    optimizer: float
    gradients: float
    activations: float
    sampling: float

    @property
    def update_peak(self) -> float:
        return self.weights + self.reference + self.optimizer + self.gradients + self.activations

    @property
    def sampling_peak(self) -> float:
        return self.weights + self.reference + self.optimizer + self.sampling

    @property
    def peak(self) -> float:
        return max(self.update_peak, self.sampling_peak)


def estimate_memory(model: ModelSize, reference: ModelSize | None, layout: Layout, load: Load) -> Estimate:
    """`reference` is None unless it is a model of its own. Reward models are not counted."""
    gradients = 4 * model.trained * layout.share("gradients")
    activations = _activations(model, layout, load) + _working_weights(model, layout, load)
    reference_bytes = _frozen_weights(reference, layout) if reference else 0
    if layout.options.offload_frozen_models and layout.on_gpu:  # it is there only while no gradient is
        activations = max(activations, reference_bytes - gradients)
        reference_bytes = 0
    sampling = _sampling(model, layout, load)
    if sampling and layout.kind.separate_masters:  # whose gradient buffers are never freed
        sampling += gradients
    return Estimate(
        weights=_policy_weights(model, layout),
        reference=reference_bytes,
        optimizer=8 * model.trained * layout.share("optimizer") if layout.options.optim == "adamw" else 0,
        gradients=gradients,
        activations=activations,
        sampling=sampling,
    )


def _frozen_weights(model: ModelSize, layout: Layout) -> float:
    in_layers = _NF4_BYTES if layout.options.load_in_4bit else layout.frozen_bytes
    total = in_layers * model.in_layers + layout.frozen_bytes * (model.weights - model.in_layers)
    return total * layout.share("weights")


def _policy_weights(model: ModelSize, layout: Layout) -> float:
    base = _frozen_weights(model, layout) if model.has_adapter else 0
    if layout.kind.separate_masters:
        return base + model.trained * (layout.compute_bytes * layout.share("weights") + 4 * layout.share("optimizer"))
    return base + 4 * model.trained * layout.share("weights")


def _working_weights(model: ModelSize, layout: Layout, load: Load) -> float:
    """Gathered or cast weights during the update, and gradients on their way to their place."""
    size = layout.compute_bytes
    outside_layers = model.weights - model.in_layers
    layer = model.in_layers / model.layers
    total = 0.0 if model.has_adapter else size * model.vocabulary * model.width  # the head's gradient
    if layout.is_split:  # the running layer and the next, and one layer's gradient before and during its reduction
        all_stay = layout.options.reshard_after_forward is False
        total += size * (outside_layers + (model.in_layers if all_stay else 2 * layer))
        return total if model.has_adapter else total + (size + 4) * layer
    if not layout.bf16 or layout.kind.separate_masters:
        return total
    if load.checkpointing and not model.has_adapter:
        return total + size * (outside_layers + layer)
    return total + size * model.trained


def _activations(model: ModelSize, layout: Layout, load: Load) -> float:
    """What the layers save for backward, and the larger of the head's and one layer's working memory."""
    size = layout.compute_bytes
    attention = 2 * model.query_width + 2 * model.key_width
    normed = 2 * model.width  # the values that go through a norm
    if model.has_qk_norm:
        normed += model.query_width + model.key_width
    # A norm keeps its input, and the next linear layer its output. The gated MLP keeps four tensors.
    layer = size * (normed + 2 * model.width + attention + 4 * model.mlp_width)
    if not (layout.on_gpu and layout.options.fast_kernels):  # a norm that is not fused also keeps a float32 copy
        layer += 4 * normed
    scores = 12 * model.heads * load.kept_scores  # before and after the softmax
    layer += scores
    is_lean = layout.options.fast_kernels and not (layout.on_gpu or layout.bf16 or layout.is_split)
    kept = size * (normed + attention + 2 * model.mlp_width) + scores if is_lean else layer
    backward = 2 * size * model.mlp_width
    if load.checkpointing:
        kept = size * model.width
        backward += layer
    # A GPU holds a chunk's logits and log-probs whole. A CPU works through them in pieces.
    logit_bytes = 4 + (2 if layout.bf16 else 0) + (4 if layout.on_gpu else 0)
    head = logit_bytes * load.scored_tokens * model.vocabulary
    return load.tokens * model.layers * kept + max(head, load.tokens * backward)


def _sampling(model: ModelSize, layout: Layout, load: Load) -> float:
    """The KV cache, the logits, and the whole weights in the compute dtype where the policy does not hold them so."""
    if not load.rows:
        return 0
    size = layout.compute_bytes
    total = 2 * size * load.cached_tokens * model.layers * model.key_width + 16 * load.rows * model.vocabulary
    if layout.is_split:
        outside_layers = model.weights - model.in_layers
        in_layers = model.in_layers if layout.options.gather_for_generation else 2 * model.in_layers / model.layers
        return total + size * (outside_layers + in_layers)
    if layout.bf16 and not layout.kind.separate_masters:
        return total + size * model.trained
    return total
