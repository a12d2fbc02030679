"""`--peft_config`: a peft `LoraConfig` as plain values, and the fields of it that a run cannot honour.

Importing this module imports neither peft nor torch.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, asdict, fields, is_dataclass
from typing import Any

from sharding.errors import UserError

# They describe a saved adapter, or follow from the command, so a new adapter gets its own.
_NOT_SETTINGS = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
    *("base_model_name_or_path", "revision"),
)
# Their defaults differ from the flags', so an object's are kept.
_ALWAYS_KEPT = ("r", "lora_alpha", "target_modules")

_GIVE_AS_MODEL = "Make that adapter with peft, save it, and give its folder as --model."
_NEEDS_TRAIN_MODE = "It needs training mode or a loss of its own, and a run keeps the model in eval mode. Drop it."
_REFUSED_FIELDS = {
    "layer_replication": f"It changes the architecture. {_GIVE_AS_MODEL}",
    "alora_invocation_tokens": "It switches the adapter on by position, which packed sequences do not keep. Drop it.",
    "arrow_config": "It routes between trained adapters, and trains none. Drop it.",
    "megatron_config": "It is for Megatron's layers. Drop it.",
    "use_qalora": "It is for GPTQ models. Use --load_in_4bit.",
    **dict.fromkeys(("velora_config", "monteclora_config", "kasa_config"), _NEEDS_TRAIN_MODE),
}
_NEEDS_DATA = f"It needs a pass over data before training. {_GIVE_AS_MODEL}"
_REFUSED_INITS = {
    **dict.fromkeys(("eva", "corda", "astra", "lora_ga"), _NEEDS_DATA),
    "loftq": "Save the base and the adapter that LoftQ makes, and give the adapter's folder as --model.",
    "pissa_niter": "Its random SVD would leave another base each time that the adapter is loaded. Use pissa.",
}


def plain_peft_config(config: Any) -> Any:
    """A `LoraConfig` or a mapping of its fields, in JSON's types. Anything else is returned as it is."""
    if is_dataclass(config) and not isinstance(config, type) and hasattr(config, "peft_type"):
        if getattr(config, "_custom_modules", None):
            raise UserError("peft_config has custom modules. Call get_peft_model yourself, and pass that as the model.")
        kept = [item.name for item in fields(config) if getattr(config, item.name) != _default_of(item)]
        config = {name: getattr(config, name) for name in (*_ALWAYS_KEPT, *kept) if hasattr(config, name)}
    if not isinstance(config, Mapping):
        return config
    peft_type = config.get("peft_type") or "LORA"
    if peft_type != "LORA":
        raise UserError(f"--peft_config is of the type {getattr(peft_type, 'value', peft_type)}. Give a LoraConfig.")
    settings = {name: value for name, value in config.items() if name not in _NOT_SETTINGS}
    try:
        return json.loads(json.dumps(settings, default=_as_json))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"--peft_config cannot be written to config.yaml: {error}. Give plain values.") from error


def refuse_unsupported(settings: Mapping[str, Any]) -> None:
    """Raise UserError, with the reason, for a field of `LoraConfig` that a new adapter cannot have."""
    for name, reason in _REFUSED_FIELDS.items():
        if settings.get(name) not in (None, False, []):
            raise UserError(f"--peft_config cannot have {name}. {reason}")
    init = settings.get("init_lora_weights", True)
    for prefix, reason in _REFUSED_INITS.items():
        if str(init).lower().startswith(prefix):
            raise UserError(f"--peft_config cannot have init_lora_weights {init}. {reason}")


def peft_targets(names: list[str]) -> str | list[str]:
    """`--lora_target_modules` as peft takes it. As in TRL, a lone value that is no name is "all-linear" or a regex."""
    is_pattern = len(names) == 1 and not re.fullmatch(r"[\w.]+", names[0])
    return names[0] if is_pattern else names


def _default_of(item: Field[Any]) -> Any:
    return item.default if item.default_factory is MISSING else item.default_factory()


def _as_json(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)  # a set's order differs between processes, and a resume compares the lists
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
