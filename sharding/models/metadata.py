"""Loading what a model has beside its weights: its config, its tokenizer, its adapter's settings and its processor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from sharding.errors import UserError, first_line
from sharding.hub_outage import explain_hub_outage
from sharding.models.lora import base_model_name, load_adapter_config
from sharding.models.model_files import find_file, read_config
from sharding.models.multimodal import read_processor_files, source_config
from sharding.models.saved_adapter import SavedAdapter
from sharding.options import Lora
from sharding.source_arguments import arguments_of, config_changes, download_arguments, loading_arguments


def load_config(source: Any, flag: str = "--model_name_or_path") -> Any:
    """Load a model's Hugging Face config, without its weights.

    For an adapter, this is the config of its base, with the adapter's vocabulary size.

    Args:
        source: A Hub id, a folder or a model object.
        flag: The flag that gave `source`, to name in an error.
    """
    if not isinstance(source, str):
        if not isinstance(source, PreTrainedModel) and not hasattr(source, "get_base_model"):
            raise UserError(f"{flag} must be a name, a folder or a Hugging Face model, not {type(source).__name__}.")
        return source.config
    if (Path(source) / "policy_zoo.json").exists():
        raise UserError(
            f"{flag} {source} is a checkpoint. Continue its run with --resume_from_checkpoint, or make it a model with "
            "python -m algos.export."
        )
    with explain_load_errors("a model", source, check=flag):
        config = read_config(base_model_name(source))
        adapter_config = load_adapter_config(source)
        vocab_size = adapter_config and SavedAdapter(source, adapter_config).resized_vocabulary(config)
    if vocab_size:
        config.get_text_config().vocab_size = vocab_size
    return config


def load_tokenizer(source: Any, model: Any) -> Any:
    """Load a tokenizer.

    Args:
        source: A Hub id, a folder, a tokenizer object, which is returned as it is, or None for the model's tokenizer.
        model: The model's Hub id, folder or object. It is used only if `source` is None.
    """
    if source is not None and not isinstance(source, str):
        return source
    name = source
    if not name:
        name = model if isinstance(model, str) else model.name_or_path
    if not name:
        raise UserError("The model was built in memory, so it has no tokenizer to load. Pass tokenizer=...")
    with explain_load_errors("a tokenizer", name, check="--tokenizer_name_or_path"):
        if load_adapter_config(name) and not find_file(name, "tokenizer_config.json"):
            name = base_model_name(name)
        tokenizer = AutoTokenizer.from_pretrained(name, **loading_arguments(name))
        # For a folder without a tokenizer, transformers returns one that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it holds no vocabulary.")
        return tokenizer


def adapter_of(source: Any) -> Lora | None:
    """The adapter that a model already has, which training would continue, or None.

    Only what the memory estimate needs is filled in: its rank `r`, and the `settings` that add weights.

    Args:
        source: A Hub id, a folder or a model object.
    """
    if isinstance(source, str):
        with explain_load_errors("a model", source, check="--model_name_or_path"):
            config = load_adapter_config(source)
    else:
        configs = getattr(source, "peft_config", {})
        config = next(iter(configs.values()), None)
    if config is None:
        return None
    names = ("use_dora", "modules_to_save", "target_parameters")
    settings = {name: getattr(config, name) for name in names if getattr(config, name, None)}
    return Lora(r=getattr(config, "r", None), settings=settings)


def offers_remote_code(name: str) -> bool:
    """Whether the config of the model `name`, or of its base, names code that comes with it. This runs none."""
    with explain_load_errors("a config", name, check="that its files are complete"):
        base_name = base_model_name(name)
        values, _ = PreTrainedConfig.get_config_dict(base_name, **download_arguments(base_name))
    return bool(values.get("auto_map"))


def load_processor_files(source: Any, lm: Any) -> dict[str, bytes]:
    """The files of the processor that comes with `source`, or else with its base. `lm` was loaded from `source`."""
    is_name = isinstance(source, str)
    names = [name for name in (source if is_name else None, lm.name_or_path) if name]
    if not names:
        return {}
    with explain_load_errors("a processor", names[0], check="that its files are complete"):
        # Only a model that has a config for each modality is worth the requests to the Hub.
        is_multimodal = bool((source_config(lm) or lm.config).sub_configs)
        return read_processor_files(list(dict.fromkeys(names)), download=is_name and is_multimodal)


@contextmanager
def explain_load_errors(what: str, name: str, check: str) -> Iterator[None]:
    """Turn a library's failure to load `what` from `name` into an error that names an outage, or what to `check`."""
    no_folder = "" if Path(name).is_dir() else f"If you meant a folder, there is none at {Path(name).absolute()}."
    try:
        with explain_hub_outage(f"Cannot load {what} from {name!r}", no_folder):
            yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code=True" in str(error):
            raise UserError(
                f"Cannot load {what} from {name!r}: it needs code that comes with its files. If you trust that code, "
                "give --trust_remote_code."
            ) from error
        remedy = f"Check {check}."
        revision = arguments_of(name).get("revision")
        if revision:
            remedy += f" It was asked for at the revision {revision!r}. If that is another model's, give `main`."
        raise UserError(f"Cannot load {what} from {name!r}: {first_line(error)}\n{remedy}") from error
    except RuntimeError as error:
        changed = ", ".join(config_changes(name))
        if not changed or "ignore_mismatched_sizes" not in str(error):
            raise
        raise UserError(
            f"The weights of {name} do not have the shapes that model_init_kwargs asks for. Check {changed} there."
        ) from error
