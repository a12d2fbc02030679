"""Converting a checkpoint's tensors into a Hugging Face model or adapter."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from sharding.distributed.ranks import Ranks
from sharding.models.adapter_layout import AdapterLayout
from sharding.models.lora import PEFT_PREFIX, load_adapter_config
from sharding.models.metadata import explain_load_errors, load_config
from sharding.models.model_files import build_on_meta, has_remote_code, read_config
from sharding.models.placement import Piece, Placement
from sharding.models.prepared_model import PreparedModel
from sharding.models.sequence_classifier import describes_classifier
from sharding.source_arguments import loading_arguments, with_arguments
from sharding.state.model_export import merge_adapter
from sharding.state.save_pretrained import INFERENCE_FILES, SOURCE_MODEL, save_unsharded, write_adapter_weights
from sharding.state.sharded_state import ADAPTER_KEYS, adapter_keys
from sharding.state.tensor_files import TensorFiles

# In a model, a weight's name includes its adapter's, as in "lora_A.default.weight". peft's files leave that out.
_ADAPTER_NAME = re.compile(r"\.modules_to_save\.[^.]+|(\.(?:lora_\w+|trainable_tokens_delta))\.[^.]+")


def export_checkpoint(
    checkpoint: Path,
    tensor_files: Iterable[Path],
    shapes: Mapping[str, Any],
    destination: Path,
    *,
    is_adapter: bool,
    merge: bool,
    dtype: str,
    base_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint's weights as a Hugging Face model or adapter, in one process.

    Args:
        checkpoint: The checkpoint's folder, which holds the model's or the adapter's config.
        tensor_files: The files that `ShardedState.save` wrote, from all ranks.
        shapes: `ShardedState.shapes` of the run.
        destination: An existing folder.
        is_adapter: Whether the run trained a LoRA adapter.
        merge: Whether to merge such an adapter into its base.
        dtype: The name of the torch dtype to write.
        base_kwargs: The `--model_init_kwargs` with which an adapter's base is loaded to merge it.
    """
    stored = TensorFiles(tensor_files)
    if not is_adapter:
        _export_model(checkpoint, stored, destination, dtype)
    elif merge or (checkpoint / "config.json").exists():  # a classifier has both configs, and is always merged
        _export_merged(checkpoint, stored, shapes, destination, dtype, base_kwargs)
    else:
        _export_adapter(checkpoint, stored, shapes, destination, dtype)


class _OnDiskPlacement(Placement):
    """Reads each weight of a model on the meta device from the checkpoint when it is asked for."""

    def __init__(self, lm: Any, stored: TensorFiles) -> None:
        super().__init__(lm)
        self._stored = stored
        self._names = {weight: name for name, weight in lm.named_parameters()}

    def whole(self, weight: nn.Parameter) -> Tensor:
        return _read_weight(self._stored, self._names[weight], weight.shape)


def _read_weight(stored: TensorFiles, name: str, shape: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    full = Piece(0, torch.empty(shape, dtype=dtype))
    return stored.read_into(f"weights/{name}", full)


def _export_model(checkpoint: Path, stored: TensorFiles, folder: Path, dtype: str) -> None:
    """Write a fully trained model, holding only one output file's weights in memory at a time."""
    with explain_load_errors("a config", str(checkpoint), check="that its files are complete"):
        config = read_config(str(checkpoint))
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not describes_classifier(config):
        lm = build_on_meta(str(checkpoint), config)
    elif describes_classifier(config) and has_remote_code(config):
        lm = build_on_meta(str(checkpoint), config, AutoModelForSequenceClassification)
    else:  # the auto class knows some language models only by the config of their multimodal wrapper
        with torch.device("meta"):
            lm = getattr(transformers, config.architectures[0])(config)
    if (checkpoint / SOURCE_MODEL).exists():
        source = json.loads((checkpoint / SOURCE_MODEL).read_bytes())
        if isinstance(source, dict):
            source = with_arguments(source["name"], {"revision": source["revision"]})
        lm.name_or_path = source
    for name, buffer in list(lm.named_buffers()):
        if f"weights/{name}" in stored:
            module_name, _, attribute = name.rpartition(".")
            setattr(lm.get_submodule(module_name), attribute, _read_weight(stored, name, buffer.shape, buffer.dtype))
    alone = Ranks(use_cpu=True)
    alone.size = 1  # one rank of a launch may export by itself
    model = PreparedModel(
        module=lm,
        outline=lm,
        weights=dict(lm.named_parameters()),
        placement=_OnDiskPlacement(lm, stored),
        ranks=alone,
        bf16=False,
        gather=False,
    )
    save_unsharded(model, folder, dtype)


def _export_adapter(checkpoint: Path, stored: TensorFiles, shapes: Mapping[str, Any], folder: Path, dtype: str) -> None:
    """Write an adapter as peft does, without loading its base."""
    if (checkpoint / ADAPTER_KEYS).exists():
        keys = json.loads((checkpoint / ADAPTER_KEYS).read_bytes())
    else:
        keys = _format_1_adapter_keys(checkpoint, shapes)
    weights = {}
    for key, entry in keys.items():
        weights[key] = stored.read_into(entry["tensor"], Piece(0, torch.empty(entry["shape"])))
    write_adapter_weights(weights, folder, dtype)
    shutil.copy(checkpoint / "adapter_config.json", folder)


def _format_1_adapter_keys(checkpoint: Path, shapes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What `ADAPTER_KEYS` would hold, for a checkpoint from before that file."""
    config = load_adapter_config(str(checkpoint))
    if getattr(config, "ensure_weight_tying", False):
        # A tied weight is stored once, and only the base's architecture tells its other keys.
        from peft import get_peft_model

        with torch.device("meta"):
            base = AutoModelForCausalLM.from_config(load_config(config.base_model_name_or_path, "the adapter's base"))
            outline = get_peft_model(base, replace(config, inference_mode=False))
        return adapter_keys(AdapterLayout.of(outline), outline)
    return {
        PEFT_PREFIX + _ADAPTER_NAME.sub(r"\1", name): {"tensor": f"weights/{name}", "shape": shape}
        for name, shape in shapes.items()
    }


def _export_merged(
    checkpoint: Path,
    stored: TensorFiles,
    shapes: Mapping[str, Any],
    folder: Path,
    dtype: str,
    base_kwargs: Mapping[str, Any] | None,
) -> None:
    """Load the adapter's base, and write it with the adapter merged in."""
    with tempfile.TemporaryDirectory() as adapter_folder:
        _export_adapter(checkpoint, stored, shapes, Path(adapter_folder), "float32")
        for name in INFERENCE_FILES:  # so that they, and not the base's, go into the merged model
            if (checkpoint / name).exists():
                shutil.copy(checkpoint / name, adapter_folder)
        merge_adapter(Path(adapter_folder), folder, dtype, base_kwargs)
    if (checkpoint / "config.json").exists():  # a classifier's, which has what training added to its base's
        config = AutoConfig.from_pretrained(checkpoint / "config.json", dtype=dtype, **loading_arguments(checkpoint))
        config.save_pretrained(folder)
