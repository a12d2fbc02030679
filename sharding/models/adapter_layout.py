"""What the files of a trained adapter hold. The final adapter and a checkpoint's export are both written from this."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sharding.models.lora import PEFT_PREFIX, absolute_if_local, unwrap_peft
from sharding.models.multimodal import MultimodalWrapper, source_config
from sharding.models.new_adapter import reads_base


@dataclass(frozen=True)
class AdapterLayout:
    """An adapter's two files, without the weights' values.

    Attributes:
        config: The peft config, for adapter_config.json.
        names: For each key of adapter_model.safetensors, the name in the model of its weight or buffer. Tied weights
            have several keys.
    """

    config: Any
    names: dict[str, str]

    @property
    def is_plain(self) -> bool:
        """Whether it is only pairs of matrices with one scale, on an unchanged base. vLLM loads no other adapter."""
        extras = (
            *("use_dora", "modules_to_save", "trainable_token_indices", "target_parameters", "lora_bias"),
            *("rank_pattern", "alpha_pattern", "use_bdlora", "layer_replication"),
        )
        has_extras = any(getattr(self.config, name, None) for name in extras)
        return not has_extras and self.config.bias == "none" and not reads_base(self.config)

    @classmethod
    def of(cls, model: Any, changed_base_names: Iterable[str] = (), is_new: bool = False) -> AdapterLayout:
        """The layout of the active adapter of `model`, which is not yet sharded.

        Args:
            model: A peft wrapper, or a model to which an adapter was added in place.
            changed_base_names: The frozen weights that differ from those in the base's files. They are saved too, and
                so are embeddings that were resized.
            is_new: Whether this run added the adapter. If so, it is saved for the class that the base's files name.
        """
        from peft import get_peft_model_state_dict

        lm = unwrap_peft(model)
        adapter_name = _active_adapter(model)
        config = copy.deepcopy(model.peft_config[adapter_name])
        base_name = config.base_model_name_or_path or lm.name_or_path
        config.base_model_name_or_path = str(absolute_if_local(base_name)) if base_name else None
        config.inference_mode = True

        base_config = source_config(lm)
        changed = {model.get_parameter(name) for name in changed_base_names}
        if base_config and base_config.get_text_config().vocab_size != lm.config.get_text_config().vocab_size:
            changed.update(weight for layer in embedding_layers(lm) for weight in layer.parameters())

        state = model.state_dict(keep_vars=True)
        tensors = get_peft_model_state_dict(model, state, adapter_name, save_embedding_layers=False)
        for key, tensor in state.items():
            is_replaced = ".original_module." in key  # by a trained copy, under `modules_to_save`
            if tensor in changed and not tensor.requires_grad and not is_replaced:
                tensors[key] = tensor

        names_by_tensor = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        names = {key.removeprefix(PEFT_PREFIX): names_by_tensor[tensor] for key, tensor in tensors.items()}
        wrapper = MultimodalWrapper.around(lm, base_config) if is_new else None
        if wrapper:
            names = {wrapper.rename(key): name for key, name in names.items()}
            _retarget(config, model.targeted_module_names, wrapper)
        return cls(config, {PEFT_PREFIX + key: name for key, name in names.items()})


def embedding_layers(lm: Any) -> list[Any]:
    """The input embeddings and the LM head of `lm`."""
    return [layer for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if layer is not None]


def _active_adapter(model: Any) -> str:
    active_adapters = model.active_adapters
    if callable(active_adapters):  # it is a method in transformers, and a property in peft
        active_adapters = active_adapters()
    return active_adapters[0]


def _retarget(config: Any, targeted: list[str], wrapper: MultimodalWrapper) -> None:
    """Make `config` select exactly the modules `targeted`, in the language model and in its wrapper alike."""
    from peft.tuners.tuners_utils import check_target_module_exists

    renamed = [wrapper.rename(name) for name in targeted]
    selected = {name for name, _ in wrapper.outline.named_modules() if check_target_module_exists(config, name)}
    if selected != set(renamed):  # the targets are full paths, or the vision tower has modules of those names
        config.target_modules = "|".join(re.escape(name) for name in dict.fromkeys([*renamed, *targeted]))
