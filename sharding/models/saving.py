"""Writing a model as `from_pretrained` reads it. Every rank takes part, and the first writes."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from sharding.models.model import Model
from sharding.models.stream import is_adapters, stream_weights
from sharding.models.unplaced import bare, outline

FILE_BYTES = 1 << 30  # a file's weights are in memory at once


def save_model(model: Model, folder: Path, dtype: str) -> None:
    """Write the model, or its adapter, with its trained weights in `dtype`. The model itself stays in float32."""
    (_save_adapter if getattr(model.module, "peft_config", None) else _save_whole)(model, folder, dtype)
    if model.ranks.rank == 0:
        # Not save_pretrained, which refuses settings that from_pretrained accepts, such as top_k without do_sample.
        model.lm.generation_config.to_json_file(folder / "generation_config.json")


def _save_whole(model: Model, folder: Path, dtype: str) -> None:
    weights = stream_weights(model)
    if model.ranks.rank:
        for _ in weights:
            pass
        return
    folder.mkdir(parents=True, exist_ok=True)
    buffers = {id(buffer) for buffer in model.outline.buffers()}
    kind = getattr(torch, dtype)
    _write(((name, x if id(x) in buffers else x.to(kind)) for name, x in weights), folder)
    config = copy.deepcopy(model.outline.config)
    config.dtype, config.architectures = dtype, [type(model.outline).__name__]
    config.save_pretrained(folder)


def _write(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        save_file(held, folder / f"{len(files)}.part", metadata={"format": "pt"})
        files.append(list(held))
        held.clear()

    for name, value in weights:
        if held and size + value.nbytes > FILE_BYTES:
            flush()
            size = 0
        held[name] = value.detach().cpu().contiguous()
        size, total = size + value.nbytes, total + value.nbytes
    flush()

    places: dict[str, str] = {}
    for index, names in enumerate(files):
        file = f"model-{index + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / f"{index}.part").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(files) > 1:
        index_text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index_text)


def _save_adapter(model: Model, folder: Path, dtype: str) -> None:
    """peft picks what to write: the adapter, and in some cases the embeddings. The rest of the base stays stand-ins."""
    lm = bare(model.outline)
    ends = [layer for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()) if layer is not None]
    embeddings = {weight for layer in ends for weight in layer.parameters()}
    values = {}
    for name, weight in model.outline.named_parameters():
        if weight.requires_grad or is_adapters(name, model.module) or weight in embeddings:
            whole = model.whole(name)
            if model.ranks.rank == 0:
                values[weight] = whole.to("cpu", getattr(torch, dtype) if weight.requires_grad else None)
    if model.ranks.rank == 0:
        state = {name: values.get(x, x).detach() for name, x in model.outline.state_dict(keep_vars=True).items()}
        writer = outline(model.outline)
        bare(writer).generation_config = GenerationConfig()
        writer.save_pretrained(folder, state_dict=state)
