"""A model's weight counts and layer widths, from its config alone, for the memory estimate."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from sharding.errors import UserError, first_line
from sharding.models.layers import dense_mlps, find_layers
from sharding.models.new_adapter import add_adapter_outline
from sharding.options import Lora


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """A model's weight counts and layer widths. Where the layers differ, a width is that of the widest.

    Attributes:
        weights: The number of weights, without an adapter.
        trained: The number of trained weights, which under LoRA are the adapter's.
        has_adapter: Whether a LoRA adapter is trained.
        in_layers: How many of `weights` are in the transformer layers.
        layers: The number of transformer layers.
        vocabulary: The vocabulary size.
        width: The hidden size.
        mlp_width: The MLP's intermediate size, summed over the experts that one token goes through.
        heads: The number of attention heads.
        query_width: The number of attention heads times the head dimension.
        key_width: The number of key-value heads times the head dimension.
        has_qk_norm: Whether attention normalizes its queries and keys.
        trained_embeddings: How many of `trained` are in embeddings.
        adapter_trains_head: Whether the adapter has a copy of the LM head, which is trained in full.
        dora_width: The summed output widths of one layer's modules that have DoRA.
        targeted_parameters: How many of `weights` get an adapter through `target_parameters`.
        unquantized_in_layers: How many of `in_layers` are in no linear layer, so that `--load_in_4bit` leaves them.
        has_dense_mlps: Whether every layer's MLP can be tiled over tokens.
    """

    weights: int
    trained: int
    has_adapter: bool
    in_layers: int
    layers: int
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    query_width: int
    key_width: int
    has_qk_norm: bool
    trained_embeddings: int = 0
    adapter_trains_head: bool = False
    dora_width: int = 0
    targeted_parameters: int = 0
    unquantized_in_layers: int = 0
    has_dense_mlps: bool = False

    @classmethod
    def of(cls, config: Any, lora: Lora | None = None, kind: Any = AutoModelForCausalLM) -> ModelSize:
        """Measure a model by building it on the meta device, which takes no memory.

        Args:
            config: The Hugging Face config.
            lora: The adapter to train, or None to train every weight.
            kind: The transformers class that builds the model.
        """
        try:
            with torch.device("meta"):
                model = kind.from_config(copy.deepcopy(config), trust_remote_code=False)
        except ValueError as error:
            raise UserError(f"That is no causal language model: {first_line(error)}\nCheck --model.") from error
        text_config = config.get_text_config()
        if not hasattr(text_config, "hidden_size"):
            raise UserError(f"A {config.model_type} model has no hidden_size to estimate from.\nRun without --check.")
        heads = _max_over_layers(text_config, "num_attention_heads") or 1
        key_value_heads = _max_over_layers(text_config, "num_key_value_heads") or heads
        head_dim = _max_over_layers(text_config, "head_dim") or text_config.hidden_size // heads

        # These come before the adapter, which is added in place.
        base_weight_count = model.num_parameters()
        layer_weights = {weight for layer in find_layers(model) for weight in layer.parameters()}
        matrices = {module.weight for module in model.modules() if isinstance(module, torch.nn.Linear | Conv1D)}
        has_dense_mlps = len(dense_mlps(model)) == len(find_layers(model))
        has_qk_norm = any(name.endswith("q_norm") for name, _ in model.named_modules())
        if lora:
            model = add_adapter_outline(model, _without_absent_modules(lora, model))
        layers = getattr(text_config, "num_hidden_layers", 1)
        embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        magnitudes = [weight for name, weight in model.named_parameters() if ".lora_magnitude_vector." in name]
        targeted = [module.get_param() for module in model.modules() if hasattr(module, "parameter_name")]
        return cls(
            weights=base_weight_count,
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            has_adapter=bool(lora),
            in_layers=sum(weight.numel() for weight in layer_weights),
            layers=layers,
            vocabulary=text_config.vocab_size,
            width=text_config.hidden_size,
            mlp_width=_mlp_width(text_config),
            heads=heads,
            query_width=heads * head_dim,
            key_width=key_value_heads * head_dim,
            has_qk_norm=has_qk_norm,
            trained_embeddings=sum(weight.numel() for weight in embeddings if weight.requires_grad),
            adapter_trains_head=hasattr(model.get_output_embeddings(), "modules_to_save"),
            dora_width=sum(weight.numel() for weight in magnitudes) // layers,
            targeted_parameters=sum(weight.numel() for weight in targeted),
            unquantized_in_layers=sum(weight.numel() for weight in layer_weights - matrices),
            has_dense_mlps=has_dense_mlps,
        )


def _without_absent_modules(lora: Lora, lm: Any) -> Lora:
    """`lora` may save modules of a classifier or of a vision tower, which the language model `lm` does not have."""
    saved = lora.settings.get("modules_to_save") or []
    present = [target for target in saved if any(name.endswith(target) for name, _ in lm.named_modules())]
    return replace(lora, settings={**lora.settings, "modules_to_save": present or None})


def _mlp_width(config: Any) -> int:
    dense_width = _max_over_layers(config, "intermediate_size") or 4 * config.hidden_size
    active_experts = _max_over_layers(config, "num_experts_per_tok")
    if not active_experts:
        return dense_width
    expert_width = _max_over_layers(config, "moe_intermediate_size") or dense_width
    return active_experts * expert_width


def _max_over_layers(config: Any, name: str) -> int:
    """The largest value of a size that may differ from layer to layer, or 0 if the config has none."""
    layer_configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    sizes = []
    for layer_config in layer_configs:
        size = getattr(layer_config, name, None) or 0
        sizes.append(max(size) if isinstance(size, list | tuple) else size)
    return max(sizes)
