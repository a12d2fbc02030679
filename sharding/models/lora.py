"""LoRA through peft: finding an adapter, continuing it, and telling an adapter's weights from its base's."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

import torch
from transformers.utils import find_adapter_config_file

from sharding.errors import UserError
from sharding.options import Lora
from sharding.peft_settings import peft_targets
from sharding.source_arguments import arguments_of, download_arguments, with_arguments

log = logging.getLogger("policy_zoo")

PEFT_PREFIX = "base_model.model."  # peft's wrapper puts this before every name, and a checkpoint leaves it out


def load_adapter_config(name: str) -> Any:
    """The peft config in the Hub repository or folder `name`, or None if it holds no adapter."""
    if find_adapter_config_file(name, **download_arguments(name)) is None:
        return None
    from peft import PeftConfig

    return PeftConfig.from_pretrained(name, **download_arguments(name))


def base_model_name(name: str) -> str:
    """The name of the base model if `name` holds an adapter, and otherwise `name` itself."""
    adapter_config = load_adapter_config(name)
    base_name = getattr(adapter_config, "base_model_name_or_path", None)
    if not base_name:
        return name
    # The revision that `name` carries is the adapter's. Its config has the base's.
    arguments = {key: value for key, value in arguments_of(name).items() if key != "revision"}
    if adapter_config.revision not in (None, "main", "unsloth"):  # Unsloth wrote its name there, as a mark
        arguments["revision"] = adapter_config.revision
    return with_arguments(base_name, arguments)


def absolute_if_local(name: str) -> str:
    """A folder's absolute path, or a Hub id as it is, so that an adapter's base is found from any folder."""
    if not Path(name).exists():
        return name
    return with_arguments(str(Path(name).resolve()), arguments_of(name))


def has_adapter(model: Any) -> bool:
    """Whether `model` has a peft adapter, in a peft wrapper or added in place."""
    return bool(getattr(model, "peft_config", None))


def continue_adapter(model: Any, lora: Lora | None) -> None:
    """Make the adapter that `model` already has trainable. A warning names what `lora` asks for in vain."""
    for config in model.peft_config.values():
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            raise UserError("The model has an adapter that is not plain LoRA. Merge it into the model first.")
    differences = _differences(lora, model) if lora else []
    if differences:
        log.warning(
            "The model already has an adapter. Training continues that one, so the LoRA flags have no effect: it keeps "
            "%s. To train a new adapter on top of it, merge it with python -m algos.export --merge, and give the "
            "result as --model.",
            "; ".join(differences),
        )
    # Adapters are loaded frozen by default, and selecting one makes it trainable.
    if hasattr(model, "get_base_model"):
        model.set_adapter(model.active_adapter)
    else:
        model._hf_peft_config_loaded = True  # transformers is not told when peft adds an adapter in place
        model.set_adapter(model.active_adapters())
    log.info("Training continues the model's LoRA adapter.")
    untie_head_lora_to_train(model)


def _differences(lora: Lora, model: Any) -> list[str]:
    """A phrase for each field of `LoraConfig` in which `lora` differs from an adapter of `model`."""

    def comparable(value: Any) -> Any:
        """A list of modules by their own names, as peft saves "all-linear" as the full path of each in each layer."""
        if not isinstance(value, list | set):
            return value
        return sorted({re.sub(r"^.*\.\d+\.(.*\.)?", "", str(item)) for item in value})

    flags = {"r": lora.r, "lora_alpha": lora.alpha, "target_modules": peft_targets(lora.target_modules or [])}
    asked = {**lora.settings, **{name: value for name, value in flags.items() if value}}
    phrases = []
    for config in model.peft_config.values():
        for name, value in asked.items():
            own_value = comparable(getattr(config, name, None))
            if value is not None and comparable(value) != own_value:
                phrases.append(f"{name} {own_value}, not {value}")
    return phrases


def untie_head_lora_to_train(model: Any) -> None:
    """`untie_head_lora`, with a warning if it has changed anything."""
    if untie_head_lora(model):
        log.warning("The LoRA on the head is no longer tied to that on the embeddings: each is trained on its own.")


def untie_head_lora(model: Any) -> bool:
    """Give the head a LoRA of its own where `ensure_weight_tying` has tied it to the embeddings', and say if it had.

    peft ties the two as separate parameters on one transposed memory, which no Sharder or device move preserves.
    """
    tied_configs = {
        name: config
        for name, config in getattr(model, "peft_config", {}).items()
        if getattr(config, "target_modules_to_tie", None)
    }
    for adapter_name, config in tied_configs.items():
        for module_name in config.target_modules_to_tie:
            layer = unwrap_peft(model).get_submodule(module_name)
            layer.kwargs.pop("tied_adapter", None)  # views of the embeddings' LoRA, which cannot be copied
            for linear in (layer.lora_A[adapter_name], layer.lora_B[adapter_name]):
                linear.weight.data = linear.weight.detach().clone(memory_format=torch.contiguous_format)
            if isinstance(config.target_modules, str):
                config.target_modules += f"|{re.escape(module_name)}"
            else:
                config.target_modules = {*config.target_modules, module_name}
        config.ensure_weight_tying = False
        config.target_modules_to_tie = None
    return bool(tied_configs)


def unwrap_peft(module: Any) -> Any:
    """The Hugging Face model in a peft wrapper, or else `module`. LoRA's layers are inside it, so they still apply."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def is_classifier(model: Any) -> bool:
    """Whether `model`, which may be in a peft wrapper, is a sequence classifier."""
    return type(unwrap_peft(model)).__name__.endswith("ForSequenceClassification")


def is_adapter_weight(name: str, model: Any) -> bool:
    """Whether the weight `name` of `model` belongs to an adapter, and not to its base."""
    adapter_names = getattr(model, "peft_config", ())
    return any(component in adapter_names for component in name.split("."))


def base_weight_names(model: Any) -> list[str]:
    """The names of the frozen weights under an adapter, which no checkpoint stores. Empty without an adapter."""
    if not has_adapter(model):
        return []
    frozen_names = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    return [name for name in frozen_names if not is_adapter_weight(name, model)]


def saved_weight_names(model: Any) -> list[str]:
    """The names of the weights that a checkpoint stores: all but an adapter's base."""
    base_names = set(base_weight_names(model))
    return [name for name, _ in model.named_parameters() if name not in base_names]


def saved_weight_shapes(model: Any) -> dict[str, list[int]]:
    """The shapes of those weights, under the names that a checkpoint gives them."""
    return {name.removeprefix(PEFT_PREFIX): list(model.get_parameter(name).shape) for name in saved_weight_names(model)}
