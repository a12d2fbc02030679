"""Adding a new LoRA adapter, with any of the fields of peft's `LoraConfig`, to a model that may hold placeholders."""

from __future__ import annotations

import copy
import difflib
import re
from dataclasses import fields, replace
from typing import Any

import torch

from sharding.errors import UserError, first_line
from sharding.models.lora import is_classifier
from sharding.models.qlora import is_4bit, layers_in_4bit
from sharding.models.unsharded_model import Fetchers
from sharding.options import DEFAULT_LORA_ALPHA, DEFAULT_LORA_RANK, Lora
from sharding.peft_settings import peft_targets, refuse_unsupported
from sharding.source_arguments import arguments_of

_INITS_WITH_ZERO_B = (True, "gaussian", "nora")  # the adapter starts by adding nothing
_INITS_WITHOUT_BASE = (*_INITS_WITH_ZERO_B, False, "orthogonal")
_INITS = (*_INITS_WITHOUT_BASE, "pissa", "olora", "mica")
_PEFT_ERRORS = (ValueError, TypeError, KeyError, AttributeError, NotImplementedError, RuntimeError, re.error)


def lora_config(lora: Lora) -> Any:
    """The `LoraConfig` that `lora` describes, without a task type."""
    from peft import LoraConfig

    refuse_unsupported(lora.settings)
    known = [item.name for item in fields(LoraConfig)]
    for name in lora.settings:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else "Drop it."
            raise UserError(f"--peft_config has {name!r}, which is no field of peft's LoraConfig. {advice}")
    for name, choices in (("init_lora_weights", _INITS), ("bias", ("none", "all", "lora_only"))):
        if lora.settings.get(name, choices[0]) not in choices:
            raise UserError(f"{name} in --peft_config must be one of {', '.join(map(str, choices))}.")
    for name in ("modules_to_save", "target_parameters"):
        names = lora.settings.get(name) or []
        if not isinstance(names, list) or not all(isinstance(item, str) for item in names):
            raise UserError(f"{name} in --peft_config must be a list of names.")

    arguments = {"target_modules": "all-linear", **copy.deepcopy(dict(lora.settings))}
    if lora.target_modules:
        arguments["target_modules"] = lora.target_modules
    if isinstance(arguments["target_modules"], list):
        arguments["target_modules"] = peft_targets(arguments["target_modules"])
    try:
        return LoraConfig(r=lora.r or DEFAULT_LORA_RANK, lora_alpha=lora.alpha or DEFAULT_LORA_ALPHA, **arguments)
    except _PEFT_ERRORS as error:
        raise UserError(f"peft refuses the adapter: {first_line(error)}\nCheck --peft_config.") from error


def check_new_adapter(lora: Lora, world_size: int, load_in_4bit: bool) -> None:
    """Refuse an adapter that could not be added to any model in this layout. This needs no model."""
    config = lora_config(lora)
    if config.use_dora and config.target_parameters:
        raise UserError("peft has no DoRA for --lora_target_parameters. Drop that flag, or --use_dora.")
    if reads_base(config) and (world_size > 1 or load_in_4bit):
        raise UserError(
            f"init_lora_weights {config.init_lora_weights} decomposes the base's weights, so it needs them unsharded "
            "and unquantized. Use one process without --load_in_4bit, or another initialization."
        )


def reads_base(config: Any) -> bool:
    """Whether peft computes the first weights of an adapter with this `config` from its base's, as for PiSSA."""
    return getattr(config, "init_lora_weights", True) not in _INITS_WITHOUT_BASE


def starts_as_its_base(config: Any) -> bool:
    """Whether switching a new adapter off gives, all through training, the model as training began."""
    return config.init_lora_weights in _INITS_WITH_ZERO_B and config.bias == "none"


def add_adapter(model: Any, lora: Lora, fetchers: Fetchers | None = None) -> Any:
    """Add a new LoRA adapter to `model` in place, and return the peft wrapper around it.

    Args:
        model: The Hugging Face model.
        lora: The adapter.
        fetchers: For each weight of `model` that is a placeholder, what returns its values. Every rank calls at once.
    """
    from peft import get_peft_model

    config = lora_config(lora)
    config.task_type = "SEQ_CLS" if is_classifier(model) else "CAUSAL_LM"  # the first trains the head too
    config.revision = arguments_of(model.name_or_path).get("revision")
    if is_classifier(model) and config.modules_to_save:  # a critic gets the policy's flags, and has another head
        config.modules_to_save = [name for name in config.modules_to_save if name != "lm_head"]
    _require_targets(model, config)
    try:
        wrapper = get_peft_model(model, config)
    except torch.OutOfMemoryError:
        raise
    except _PEFT_ERRORS as error:
        advice = "Check the LoRA flags and --peft_config." if lora.settings else "Set --lora_target_modules."
        if "ParamWrapper" in str(error):
            advice = "peft adapts fused experts that way. Leave them out, as in --lora_target_modules q_proj v_proj."
        raise UserError(f"Cannot add LoRA: {first_line(error)}\n{advice}") from error
    if fetchers:
        _fill_in_from_base(wrapper, fetchers)
    return wrapper


def add_adapter_outline(model: Any, lora: Lora) -> Any:
    """Like `add_adapter`, for a model without values. Only the names and shapes of the result are right."""
    if reads_base(lora_config(lora)):
        lora = replace(lora, settings={**lora.settings, "init_lora_weights": True})
    with torch.device("meta"):
        return add_adapter(model, lora)


def _require_targets(model: Any, config: Any) -> None:
    """peft accepts a list of names if just one of them matches, and so would leave a misspelt one untrained."""
    modules = dict(model.named_modules())
    weights = dict(model.named_parameters())
    targets = config.target_modules if isinstance(config.target_modules, set) else ()
    for target in sorted(targets):
        if not _matches(target, modules):
            raise UserError(f"Cannot add LoRA: the model has no module {target!r}. Check --lora_target_modules.")
    for target in config.target_parameters or ():
        if not _matches(target, weights):
            raise UserError(f"Cannot add LoRA: the model has no weight {target!r}. Check --lora_target_parameters.")
        if _matches(target, layers_in_4bit(model)):
            raise UserError(f"{target} is in 4 bits, so give its module to --lora_target_modules instead.")
    for target in config.modules_to_save or ():
        saved = [module for name, module in modules.items() if name.endswith(target)]  # peft's rule for these
        if not saved:
            raise UserError(f"Cannot add LoRA: the model has no module {target!r}. Check --lora_modules_to_save.")
        if any(is_4bit(layer) for module in saved for layer in module.modules()):
            raise UserError(f"{target} is in 4 bits, which cannot be trained. Drop it from --lora_modules_to_save.")


def _matches(target: str, by_name: dict[str, Any]) -> list[Any]:
    return [item for name, item in by_name.items() if f".{name}".endswith(f".{target}")]


@torch.no_grad()
def _fill_in_from_base(wrapper: Any, fetchers: Fetchers) -> None:
    """Compute again what peft has taken from placeholders: the copies of saved modules, and DoRA's magnitudes."""
    from peft.utils import ModulesToSaveWrapper

    name = wrapper.active_adapter
    config = wrapper.peft_config[name]
    for module in list(wrapper.modules()):
        if isinstance(module, ModulesToSaveWrapper):
            originals = dict(module.original_module.named_parameters())
            for key, trained in module.modules_to_save[name].named_parameters():
                if originals.get(key) in fetchers:
                    trained.data = fetchers[originals[key]]().to("cpu", torch.float32, copy=True)
        elif name in getattr(module, "lora_magnitude_vector", ()) and module.get_base_layer().weight in fetchers:
            weight = module.get_base_layer().weight
            placeholder = weight.data
            weight.data = fetchers[weight]().to("cpu", weight.dtype)  # float32, or the bytes of a 4-bit one
            module.lora_variant[name].init(module, adapter_name=name, config=config)
            weight.data = placeholder
