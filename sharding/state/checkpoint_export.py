"""Converting a checkpoint's tensors into a Hugging Face model or adapter."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from sharding.backends.replicated import Replicated
from sharding.distributed.ranks import Ranks
from sharding.models.placement import Piece, Placement
from sharding.models.prepared_model import PreparedModel
from sharding.options import SharderOptions
from sharding.state.save_pretrained import save_unsharded
from sharding.state.sharded_state import PEFT_PREFIX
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
    """
    stored = TensorFiles(tensor_files)
    if not is_adapter:
        _export_model(checkpoint, stored, destination, dtype)
    elif merge:
        _export_merged(checkpoint, stored, shapes, destination, dtype)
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
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        lm = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    for name, buffer in list(lm.named_buffers()):
        if f"weights/{name}" in stored:
            module_name, _, attribute = name.rpartition(".")
            setattr(lm.get_submodule(module_name), attribute, _read_weight(stored, name, buffer.shape, buffer.dtype))
    model = PreparedModel(
        module=lm,
        outline=lm,
        weights=dict(lm.named_parameters()),
        placement=_OnDiskPlacement(lm, stored),
        ranks=Ranks(use_cpu=True),
        bf16=False,
        gather=False,
    )
    save_unsharded(model, folder, dtype)


def _export_adapter(checkpoint: Path, stored: TensorFiles, shapes: Mapping[str, Any], folder: Path, dtype: str) -> None:
    """Write an adapter as peft does, without loading its base."""
    weights = {}
    for name, shape in shapes.items():
        name_in_file = PEFT_PREFIX + _ADAPTER_NAME.sub(r"\1", name)
        weights[name_in_file] = _read_weight(stored, name, shape).to(getattr(torch, dtype))
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    shutil.copy(checkpoint / "adapter_config.json", folder)


def _export_merged(checkpoint: Path, stored: TensorFiles, shapes: Mapping[str, Any], folder: Path, dtype: str) -> None:
    """Load the adapter's base, and write it with the adapter merged in."""
    with tempfile.TemporaryDirectory() as adapter_folder, Replicated(SharderOptions(), Ranks(use_cpu=True)) as sharder:
        _export_adapter(checkpoint, stored, shapes, Path(adapter_folder), "float32")
        sharder.load_policy(adapter_folder)
        save_unsharded(sharder.policy, folder, dtype)
