"""Streaming a model's unsharded weights one at a time, named as in a Hugging Face checkpoint, with LoRA merged."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from sharding.errors import UserError
from sharding.models.lora import is_adapter_weight, unwrap_peft
from sharding.models.prepared_model import PreparedModel
from sharding.models.qlora import dequantized, is_4bit, is_stored_transposed, layers_in_4bit

# What peft adds to the name of a weight whose module it wraps: "q_proj.weight" becomes "q_proj.base_layer.weight".
_PEFT_INFIX = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")
_LAYER_PREFIX = re.compile(r"^.*?\.\d+\.")  # such as "model.layers.3."


def streams_tied(lm: Any) -> bool:
    """Whether the head and the embeddings are one weight in the stream. An adapter on either unties them."""
    embeddings = lm.get_input_embeddings()
    head = lm.get_output_embeddings()
    if head is None:
        return False
    is_wrapped_by_peft = bool(list(embeddings.children()) or list(head.children()))
    return not is_wrapped_by_peft and embeddings.weight is head.weight


def streamed_config(lm: Any) -> Any:
    """A copy of the config of `lm` that describes the weights as they are streamed."""
    config = copy.deepcopy(lm.config)
    config.architectures = [type(lm).__name__]
    vars(config).pop("quantization_config", None)  # 4-bit weights are streamed dequantized
    text_config = config.get_text_config()
    says_tied = getattr(config, "tie_word_embeddings", False) or getattr(text_config, "tie_word_embeddings", False)
    if says_tied and not streams_tied(lm):
        config.tie_word_embeddings = False
        text_config.tie_word_embeddings = False
    return config


def cast_matrices(weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Cast the floating-point matrices of a weight stream to `dtype`, and pass all other tensors on unchanged."""
    for name, tensor in weights:
        is_matrix = tensor.ndim > 1 and tensor.is_floating_point()
        yield name, tensor.to(dtype) if is_matrix else tensor


@torch.no_grad()
def stream_weights(model: PreparedModel, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight once, unsharded, with its name in a checkpoint. Every rank has to read the stream to its end.

    LoRA is merged into a float32 copy of its base weight. Other tensors may be the model's own, so they are only for
    reading, and valid only until the next optimizer step.

    Args:
        model: The model to stream.
        dtype: The dtype of the matrices. Vectors stay float32, as an inference engine keeps some of them in float32.
    """
    lm = unwrap_peft(model.outline)
    names_by_id = {id(placeholder): name for name, placeholder in model.outline.named_parameters()}
    state = _base_state_dict(lm, model.module)
    quantized_layers = {id(layer.weight): layer for layer in layers_in_4bit(lm).values()}

    def gather(placeholder: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        weight = model.weights[names_by_id[id(placeholder)]]
        if id(placeholder) in quantized_layers:
            return dequantized(quantized_layers[id(placeholder)], model.placement.whole(weight)).to(dtype)
        return model.placement.whole_as(weight, dtype if weight.dtype.is_floating_point else weight.dtype)

    @lru_cache(maxsize=1)  # a module's weight and bias are read one after the other
    def merged_state(module_name: str) -> dict[str, Tensor]:
        module = lm.get_submodule(module_name)
        real_weights = {id(weight): nn.Parameter(gather(weight).clone()) for weight in module.parameters()}
        return _merge_adapter(copy.deepcopy(module, real_weights))

    def read(name: str) -> Tensor:
        values = read_merged(name)
        layer = quantized_layers.get(id(state[name]))
        return values.T.contiguous() if layer and is_stored_transposed(layer) else values

    def read_merged(name: str) -> Tensor:
        tensor = state[name]
        wanted_dtype = dtype if tensor.ndim > 1 else torch.float32
        module_name, *suffixes = _PEFT_INFIX.split(name)
        if suffixes:  # peft has wrapped this weight's module
            attribute = suffixes[-1].removeprefix(".")
            return merged_state(module_name)[attribute].to(wanted_dtype)
        is_buffer = id(tensor) not in names_by_id
        return tensor if is_buffer else gather(tensor, wanted_dtype)

    # transformers holds some weights in another form than its files do, such as all experts in one tensor.
    # Those are converted back a layer at a time. All others need at most a new name.
    checkpoint_names = _names_of_unconverted_weights(lm, state)
    for _, names_in_layer in groupby(state, key=_LAYER_PREFIX.findall):
        to_convert = {}
        for name in names_in_layer:
            plain_name = _without_peft_infix(name)
            if plain_name in checkpoint_names:
                yield checkpoint_names[plain_name], read(name)
            else:
                to_convert[plain_name] = read(name)
        if to_convert:
            yield from revert_weight_conversion(lm, to_convert).items()


def _without_peft_infix(name: str) -> str:
    return _PEFT_INFIX.sub("", name)


def _base_state_dict(lm: Any, module: Any) -> dict[str, Tensor]:
    """The weights and buffers of `lm` without its adapter. Tied ones appear once, unless an adapter has untied them."""
    ignored_names = lm._keys_to_ignore_on_save or ()
    state = {}
    seen_ids = set()
    for name, tensor in lm.state_dict(keep_vars=True).items():
        if is_adapter_weight(name, module) or _without_peft_infix(name) in ignored_names:
            continue
        if _PEFT_INFIX.search(name):
            state[name] = tensor  # merging gives it values of its own
        elif id(tensor) not in seen_ids:
            seen_ids.add(id(tensor))
            state[name] = tensor
    return state


def _names_of_unconverted_weights(lm: Any, state: dict[str, Tensor]) -> dict[str, str]:
    """For each weight that a checkpoint stores as it is: its name there, by its name in the model without peft.

    They are found by a dry run of the conversion on meta tensors, in which such a weight comes out as the same object.
    """
    probes = {_without_peft_infix(name): torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    converted = revert_weight_conversion(lm, dict(probes))
    converted_names = {id(tensor): name for name, tensor in converted.items()}
    return {name: converted_names[id(probe)] for name, probe in probes.items() if id(probe) in converted_names}


def _merge_adapter(module: Any) -> dict[str, Tensor]:
    """Merge the adapter of one peft module in place, and return the weights and buffers of the module that it wraps."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        merged = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        return merged.state_dict()
    base = module.get_base_layer()
    if any(getattr(module, "lora_bias", {}).values()) and base.bias is None:
        raise UserError(
            "The adapter has lora_bias on a layer that has no bias to merge it into. Use it unmerged, and sample with "
            "--rollout torch."
        )
    if not is_4bit(base):
        module.merge()
    else:  # peft's `merge` would round the sum to 4 bits again
        _merge_into_dequantized(module, base)
    return {name: tensor.detach() for name, tensor in (*base.named_parameters(), *base.named_buffers())}


def _merge_into_dequantized(module: Any, base: Any) -> None:
    for adapter in module.active_adapters:
        is_dora = module.use_dora[adapter]
        if adapter in module.lora_variant and not is_dora:
            raise UserError("Only LoRA and DoRA can be merged into a 4-bit model. Drop --load_in_4bit.")
        base.weight += module.get_delta_weight(adapter)
        if is_dora:
            magnitudes = module.lora_magnitude_vector[adapter].weight
            base.weight *= (magnitudes / base.weight.norm(dim=1)).unsqueeze(1)
        if module.lora_bias[adapter]:
            base.bias += module.lora_B[adapter].bias * module.scaling[adapter]
