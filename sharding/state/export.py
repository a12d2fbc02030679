"""From a checkpoint's tensors to a Hugging Face model or adapter."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from sharding.backends.replicated import Replicated
from sharding.launch.ranks import Ranks
from sharding.models.model import Model
from sharding.models.placement import Piece, Placement
from sharding.models.saving import save_whole
from sharding.options import Options
from sharding.state.files import Stored
from sharding.state.training import PEFT_PREFIX

# A model's names hold the adapter's, which its file leaves out.
_ADAPTERS_NAME = re.compile(r"\.modules_to_save\.[^.]+|(\.(?:lora_\w+|trainable_tokens_delta))\.[^.]+")


class _OnDisk(Placement):
    def __init__(self, lm: Any, stored: Stored) -> None:
        super().__init__(lm)
        self._stored, self._names = stored, {weight: name for name, weight in lm.named_parameters()}

    def whole(self, weight: nn.Parameter) -> Tensor:
        return _read(self._stored, self._names[weight], weight.shape)


def _read(stored: Stored, name: str, shape: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    return stored.read_into(f"weights/{name}", Piece(0, torch.empty(shape, dtype=dtype)))


def export_model(checkpoint: Path, stored: Stored, folder: Path, dtype: str) -> None:
    """With one file's weights in memory at a time."""
    with torch.device("meta"):
        lm = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(checkpoint, trust_remote_code=False), trust_remote_code=False
        )
    for name, buffer in list(lm.named_buffers()):
        if f"weights/{name}" in stored:
            owner, _, own_name = name.rpartition(".")
            setattr(lm.get_submodule(owner), own_name, _read(stored, name, buffer.shape, buffer.dtype))
    parts: dict[str, Any] = {
        "weights": dict(lm.named_parameters()),
        "placement": _OnDisk(lm, stored),
        "ranks": Ranks(use_cpu=True),
    }
    save_whole(Model(module=lm, outline=lm, bf16=False, gather=False, **parts), folder, dtype)


def export_adapter(checkpoint: Path, stored: Stored, shapes: Mapping[str, Any], folder: Path, dtype: str) -> None:
    weights = {
        PEFT_PREFIX + _ADAPTERS_NAME.sub(r"\1", name): _read(stored, name, shape).to(getattr(torch, dtype))
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    shutil.copy(checkpoint / "adapter_config.json", folder)


def export_merged(checkpoint: Path, stored: Stored, shapes: Mapping[str, Any], folder: Path, dtype: str) -> None:
    """This loads the adapter's base."""
    with tempfile.TemporaryDirectory() as adapter, closing(Replicated(Options(), Ranks(use_cpu=True))) as sharder:
        export_adapter(checkpoint, stored, shapes, Path(adapter), "float32")
        sharder.load_policy(adapter)
        save_whole(sharder.policy, folder, dtype)
