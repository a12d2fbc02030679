"""Writing a model as `from_pretrained` reads it. Every rank takes part, and the first writes."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from sharding.models.model import Model
from sharding.models.stream import is_adapters, stream_weights, streamed_config
from sharding.models.unplaced import bare, outline

FILE_BYTES = 1 << 30  # a file's weights are in memory at once


def save_model(model: Model, folder: Path, dtype: str) -> None:
    """Write the model, or its adapter, with its trained weights in `dtype`. The model itself stays in float32."""
    (_save_adapter if model.has_adapter else save_whole)(model, folder, dtype)
    model.ranks.on_first(lambda: _save_generation_config(model, folder))


def _save_generation_config(model: Model, folder: Path) -> None:
    # Not save_pretrained, which refuses settings that from_pretrained accepts, such as top_k without do_sample.
    model.lm.generation_config.to_json_file(folder / "generation_config.json")


def _save_config(model: Model, folder: Path, dtype: str) -> None:
    config = streamed_config(bare(model.outline))
    config.dtype = dtype
    config.save_pretrained(folder)


def save_configs(model: Model, folder: Path) -> None:
    """All that describes the model, or its adapter, but for the weights."""
    _save_generation_config(model, folder)
    if not model.has_adapter:
        _save_config(model, folder, "float32")
        return
    active = model.module.active_adapters
    config = copy.deepcopy(model.module.peft_config[(active() if callable(active) else active)[0]])
    config.base_model_name_or_path = config.base_model_name_or_path or model.lm.name_or_path or None
    config.save_pretrained(folder)


def save_whole(model: Model, folder: Path, dtype: str) -> None:
    """With any adapter merged."""
    buffers, kind = {id(buffer) for buffer in model.outline.buffers()}, getattr(torch, dtype)

    def write(weights: Iterable[tuple[str, Tensor]]) -> None:
        write_weights(((name, x if id(x) in buffers else x.to(kind)) for name, x in weights), folder)
        _save_config(model, folder, dtype)

    model.ranks.read_on_first(stream_weights(model), write)


def buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Runs of at most `limit` bytes, or of one tensor. Each is emptied when the next is asked for."""
    held: dict[str, Tensor] = {}
    size = 0
    for name, value in weights:
        if held and size + value.nbytes > limit:
            yield held
            held.clear()
            size = 0
        held[name], size = value, size + value.nbytes
    yield held


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """As model.safetensors, or as several files with an index."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    total = 0
    for held in buckets(((name, value.detach().cpu().contiguous()) for name, value in weights), FILE_BYTES):
        save_file(held, folder / f"{len(files)}.part", metadata={"format": "pt"})
        files.append(list(held))
        total += sum(value.nbytes for value in held.values())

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
                values[weight] = whole.to("cpu", getattr(torch, dtype) if weight.requires_grad else torch.float32)

    def write() -> None:
        state = {name: values.get(x, x).detach() for name, x in model.outline.state_dict(keep_vars=True).items()}
        writer = outline(model.outline)
        bare(writer).generation_config = GenerationConfig()
        writer.save_pretrained(folder, state_dict=state)

    model.ranks.on_first(write)
