"""Reading a model's config and its other small files, at the revision and with the trust that its name carries."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module

from sharding.errors import UserError
from sharding.source_arguments import config_changes, download_arguments, loading_arguments


def read_config(name: str, download: bool = True) -> Any:
    """The config in the folder or Hub repository `name`, with the changes that `name` carries."""
    arguments = loading_arguments(name)
    if not download:
        arguments["local_files_only"] = True
    changes = config_changes(name)
    config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **arguments, **changes)
    unknown = [key for key in changes if key in unused]
    if unknown:
        raise UserError(
            f"model_init_kwargs has {', '.join(unknown)}, which the config of {name} does not have. Drop that, or "
            "load the model yourself and pass the object in Python."
        )
    if arguments["trust_remote_code"]:
        _register_remote_model(name, config)
    return config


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


def has_remote_code(lm: Any) -> bool:
    """Whether the class of `lm` came with its files, and not with transformers."""
    return type(lm).__module__.startswith("transformers_modules.")


def save_config(lm: Any, config: Any, folder: Path) -> None:
    """Save `config`, which describes `lm`, and with it any remote code that loading the two needs."""
    folder.mkdir(parents=True, exist_ok=True)
    if has_remote_code(lm):
        custom_object_save(lm, folder, config=config)
    config.save_pretrained(folder)


def _register_remote_model(name: str, config: Any) -> None:
    """Let `from_config`, which knows no revision, build the model. `from_pretrained` would register it likewise."""
    reference = getattr(config, "auto_map", {}).get(AutoModelForCausalLM.__name__)
    if reference and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        model_class: Any = get_class_from_dynamic_module(reference, name, **download_arguments(name))
        model_class.register_for_auto_class(AutoModelForCausalLM)
        AutoModelForCausalLM.register(type(config), model_class, exist_ok=True)
