"""Going through the loading of a model on the meta device, to find its faults without reading its weights."""

from __future__ import annotations

import json
import logging
import warnings
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from sharding.errors import UserError
from sharding.models.loading import ALREADY_QUANTIZED, require_shardable_base
from sharding.models.lora import (
    base_model_name,
    continue_adapter,
    has_adapter,
    load_adapter_config,
    saved_weight_shapes,
)
from sharding.models.metadata import explain_load_errors
from sharding.models.model_files import build_on_meta, read_config
from sharding.models.new_adapter import add_adapter_outline
from sharding.models.saved_adapter import SavedAdapter
from sharding.models.sequence_classifier import (
    ScalarHeadOptions,
    adapt_to_classifier,
    describes_classifier,
    require_language_model,
    with_scalar_head,
)
from sharding.models.unsharded_model import meta_copy
from sharding.options import Lora

log = logging.getLogger("policy_zoo")


def rehearse_loading(
    source: Any,
    world_size: int,
    lora: Lora | None = None,
    load_in_4bit: bool = False,
    is_trained: bool = True,
    scalar_head: ScalarHeadOptions | None = None,
) -> dict[str, list[int]]:
    """Raise the UserError that loading a causal language model would, as far as that needs none of its weights.

    Args:
        source: A Hub id, a folder, or a model object, which is not changed.
        world_size: The number of ranks that would load it.
        lora: The adapter that would be added.
        load_in_4bit: Whether it would be loaded in 4 bits.
        is_trained: False for a frozen model, whose adapter may be of any kind.
        scalar_head: The head that would replace its LM head.

    Returns:
        The shapes of the weights that a checkpoint of it would hold, by name.
    """
    if isinstance(source, str):
        with explain_load_errors("a causal language model", source, check="that its files are complete"):
            model = _load_outline(source, world_size, load_in_4bit, scalar_head)
    else:
        _refuse_quantized(source.config, load_in_4bit)
        model = meta_copy(source)
        if scalar_head:
            model = with_scalar_head(model, scalar_head)

    if has_adapter(model) and is_trained:
        continue_adapter(model, lora)
    elif lora:
        model = add_adapter_outline(model, lora)
    return saved_weight_shapes(model)


def _load_outline(name: str, world_size: int, load_in_4bit: bool, head: ScalarHeadOptions | None) -> Any:
    base_name = base_model_name(name)
    config = read_config(base_name)
    _refuse_quantized(config, load_in_4bit)
    if Path(base_name).is_dir():
        _require_weight_files(Path(base_name))

    adapter_config = load_adapter_config(name)
    if world_size > 1 and not load_in_4bit:
        require_shardable_base(adapter_config)
    adapter = SavedAdapter(name, adapter_config) if adapter_config else None
    kind = AutoModelForImageTextToText if adapter and adapter.needs_wrapper(config) else AutoModelForCausalLM
    if not head:
        require_language_model(config, name)
    if head and describes_classifier(config):
        kind = AutoModelForSequenceClassification
    model = build_on_meta(base_name, config, kind)
    if head:
        model = with_scalar_head(model, head)
    if adapter is None:
        return model
    if head:
        adapt_to_classifier(adapter, model)
    adapter.config.init_lora_weights = True  # others, such as PiSSA, compute on the base's weights
    with warnings.catch_warnings(action="ignore"):  # torch warns that copying into a meta tensor does nothing
        return adapter.load_onto(model, config)[0]


def _refuse_quantized(config: Any, load_in_4bit: bool) -> None:
    if getattr(config, "quantization_config", None) and not load_in_4bit:
        raise UserError(ALREADY_QUANTIZED)


def _require_weight_files(folder: Path) -> None:
    """Opening a safetensors file reads only its header, which shows whether the file is whole."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        names = {"model.safetensors"}
    elif index.exists():
        names = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
    else:
        if not any(folder.glob("*.bin")) and not any(folder.glob("*.safetensors")):
            # A config and a tokenizer are enough to check data and to estimate memory before a download.
            log.warning("%s holds no weights, so a run could not start from it.", folder)
        return
    for name in sorted(names):
        with safe_open(folder / name, "pt"):
            pass
