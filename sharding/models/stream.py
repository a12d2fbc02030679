"""A model's weights, one at a time, as a Hugging Face checkpoint names them."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from sharding.errors import UserError
from sharding.models.model import Model
from sharding.models.quantized import dequantized, is_4bit
from sharding.models.unplaced import bare

_WRAPPED = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")  # where peft keeps the model's own


def is_adapters(name: str, module: Any) -> bool:
    """Whether the weight of this name belongs to an adapter, and not to its base."""
    return not set(name.split(".")).isdisjoint(getattr(module, "peft_config", ()))


def streams_tied(lm: Any) -> bool:
    """Whether the head and the embeddings are one weight in the stream. An adapter on either sets them apart."""
    ends = (lm.get_input_embeddings(), lm.get_output_embeddings())
    return not any(list(end.children()) for end in ends) and ends[0].weight is ends[1].weight


def streamed_config(lm: Any) -> Any:
    """A copy of the config, for the weights as they are streamed."""
    config = copy.deepcopy(lm.config)
    config.architectures = [type(lm).__name__]
    if any(getattr(x, "tie_word_embeddings", False) for x in (config, config.get_text_config())) and not streams_tied(
        lm
    ):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


@torch.no_grad()
def stream_weights(model: Model, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
    """Each weight once, whole, with LoRA merged into a float32 copy. Every rank has to read it to its end.

    Matrices come in `dtype`. Vectors stay float32, as an engine keeps some of them so.
    A tensor may be the model's own, so it is only for reading, and only until the next step.
    """
    lm = bare(model.outline)
    names = {id(weight): name for name, weight in model.outline.named_parameters()}

    def whole(stand_in: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        weight = model.weights[names[id(stand_in)]]
        if is_4bit(weight):
            return dequantized(weight).to(dtype)
        return model.placement.whole_as(weight, dtype if weight.is_floating_point() else weight.dtype)

    @lru_cache(maxsize=1)
    def merged(layer_name: str) -> dict[str, Tensor]:
        layer = lm.get_submodule(layer_name)
        return _merge(copy.deepcopy(layer, {id(w): nn.Parameter(whole(w).clone()) for w in layer.parameters()}))

    def read(name: str) -> Tensor:
        layer, *inside = _WRAPPED.split(name)
        wanted = dtype if state[name].ndim > 1 else torch.float32
        if inside:
            return merged(layer)[inside[-1][1:]].to(wanted)
        return whole(state[name], wanted) if id(state[name]) in names else state[name]

    state = _own_state(lm, model.module)
    # transformers holds some weights in another form than its files do, such as all experts in one tensor.
    shapes = {_WRAPPED.sub("", name): torch.empty(value.shape, device="meta") for name, value in state.items()}
    in_files = {id(shape): name for name, shape in revert_weight_conversion(lm, dict(shapes)).items()}
    for _, layer in groupby(state, lambda name: re.findall(r"^.*?\.\d+\.", name)):
        reshaped = {}
        for name in layer:
            plain = _WRAPPED.sub("", name)
            if id(shapes[plain]) in in_files:
                yield in_files[id(shapes[plain])], read(name)
            else:
                reshaped[plain] = read(name)
        if reshaped:
            yield from revert_weight_conversion(lm, reshaped).items()


def _own_state(lm: Any, module: Any) -> dict[str, Tensor]:
    """The base's weights and buffers. Tied ones come once, unless an adapter has set them apart."""
    state, seen = {}, set()
    for name, value in lm.state_dict(keep_vars=True).items():
        if is_adapters(name, module) or _WRAPPED.sub("", name) in (lm._keys_to_ignore_on_save or ()):
            continue
        if (identity := name if _WRAPPED.search(name) else id(value)) not in seen:
            seen.add(identity)
            state[name] = value
    return state


def _merge(layer: Any) -> dict[str, Tensor]:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None).state_dict()
    base = layer.get_base_layer()
    if not is_4bit(base):
        layer.merge()
    elif layer.lora_variant:
        raise UserError("Only plain LoRA can be merged into a 4-bit model. Drop --load_in_4bit.")
    else:  # peft would round the sum to 4 bits again
        base.weight += sum(map(layer.get_delta_weight, layer.active_adapters))
    return {name: x.detach() for name, x in (*base.named_parameters(), *base.named_buffers())}
