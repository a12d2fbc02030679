"""Reading a model's config and its other small files, at the revision and with the trust that its name carries."""

from __future__ import annotations

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, StrictDataclassError
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module

from sharding.errors import UserError
from sharding.source_arguments import config_changes, download_arguments, loading_arguments


def read_config(name: str, download: bool = True) -> Any:
    """The config in the folder or Hub repository `name`, with the changes that `name` carries."""
    arguments = loading_arguments(name)
    if not download:
        arguments["local_files_only"] = True
    changes = config_changes(name)
    try:
        config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **arguments, **changes)
    except StrictDataclassError as error:
        origin = "model_init_kwargs" if changes else "its config.json"
        reason = " ".join(str(error).split())
        raise UserError(f"The config of {name} is not valid: {reason}\nCheck {origin}.") from error
    unknown = [key for key in changes if key in unused]
    if unknown:
        raise UserError(
            f"model_init_kwargs has {', '.join(unknown)}, which the config of {name} does not have. Drop that, or "
            "load the model yourself and pass the object in Python."
        )
    for key in changes.keys() & {"rope_scaling", "rope_parameters"}:
        _require_rope_theta(config, key)
    if has_remote_code(config):
        _register_remote_model(name, config)
    return config


def build_on_meta(name: str, config: Any, kind: Any = AutoModelForCausalLM) -> Any:
    """The model that `kind.from_pretrained(name)` would give, without values. `config` is that of `name`."""
    remote_class = _remote_class(name, config, kind)
    with torch.device("meta"):
        if remote_class:
            return remote_class._from_config(copy.deepcopy(config))
        return kind.from_config(copy.deepcopy(config), trust_remote_code=False)


def find_file(name: str, file_name: str, download: bool = True) -> Path | None:
    """The file `file_name` of the folder or Hub repository `name`, or None if it has none."""
    if Path(name).is_dir():
        path = Path(name, file_name)
        return path if path.is_file() else None
    arguments = download_arguments(name)
    if not download:
        arguments["local_files_only"] = True
    with suppress(EntryNotFoundError, HFValidationError):
        return Path(hf_hub_download(name, file_name, **arguments))
    return None


def has_remote_code(lm_or_config: Any) -> bool:
    """Whether its class came with the model's files, and not with transformers."""
    return type(lm_or_config).__module__.startswith("transformers_modules.")


def save_config(lm: Any, config: Any, folder: Path) -> None:
    """Save `config`, which describes `lm`, and with it any remote code that loading the two needs."""
    folder.mkdir(parents=True, exist_ok=True)
    if has_remote_code(lm):
        custom_object_save(lm, folder, config=config)
    config.save_pretrained(folder)


def _require_rope_theta(config: Any, key: str) -> None:
    """In transformers 4, `rope_scaling` left the base frequency alone. Now it replaces all rotary parameters."""
    parameters = getattr(config, "rope_parameters", None) or {}
    is_for_all_layers = not any(isinstance(value, dict) for value in parameters.values())
    if is_for_all_layers and "rope_theta" not in parameters and not hasattr(config, "rope_theta"):
        raise UserError(
            f"{key} in model_init_kwargs replaces all of the model's rotary parameters. Add rope_theta to it, with the "
            "value in the model's config.json."
        )


def _remote_class(name: str, config: Any, kind: Any) -> Any:
    """The class for the auto class `kind` that comes with `name`, or None if there is none or it is not trusted.

    A trusted one is used even if transformers has the architecture too, as for Phi-3. The two may differ in weights.
    """
    reference = getattr(config, "auto_map", {}).get(kind.__name__)
    if not reference or not loading_arguments(name)["trust_remote_code"]:
        return None
    model_class: Any = get_class_from_dynamic_module(reference, name, **download_arguments(name))
    model_class.register_for_auto_class(kind)
    return model_class


def _register_remote_model(name: str, config: Any) -> None:
    """Let code that has only the remote `config`, as the memory estimate does, build the model with `from_config`."""
    model_class = _remote_class(name, config, AutoModelForCausalLM)
    if model_class:
        AutoModelForCausalLM.register(type(config), model_class, exist_ok=True)
