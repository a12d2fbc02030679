"""Saving a model so that `from_pretrained` loads it. Every rank helps to gather the weights, and rank 0 writes."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from sharding.models.lora import is_adapter_weight, unwrap_peft
from sharding.models.prepared_model import PreparedModel
from sharding.models.unsharded_model import meta_copy
from sharding.state.weight_stream import stream_weights, streamed_config

FILE_BYTES = 1 << 30  # the size limit of a safetensors file, all of whose tensors are in memory at once


def save_model(model: PreparedModel, folder: Path, dtype: str) -> None:
    """Save the model, or only its adapter, with the trained weights in `dtype`. The model itself is not cast."""
    if model.has_adapter:
        _save_adapter(model, folder, dtype)
    else:
        save_unsharded(model, folder, dtype)
    model.ranks.on_first(lambda: _save_generation_config(model, folder))


def save_configs(model: PreparedModel, folder: Path) -> None:
    """Save the generation config, and the config of the model or of its adapter. No other rank is involved."""
    _save_generation_config(model, folder)
    if model.has_adapter:
        _save_adapter_config(model, folder)
    else:
        _save_model_config(model, folder, "float32")


def save_unsharded(model: PreparedModel, folder: Path, dtype: str) -> None:
    """Save the full model and its config, with any adapter merged in. Buffers keep their own dtype."""
    buffer_ids = {id(buffer) for buffer in model.outline.buffers()}
    torch_dtype = getattr(torch, dtype)

    def cast(tensor: Tensor) -> Tensor:
        return tensor if id(tensor) in buffer_ids else tensor.to(torch_dtype)

    def write(weights: Iterable[tuple[str, Tensor]]) -> None:
        cast_weights = ((name, cast(tensor)) for name, tensor in weights)
        write_weights(cast_weights, folder)
        _save_model_config(model, folder, dtype)

    model.ranks.read_on_first(stream_weights(model), write)


def buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Group named tensors, in order, into dicts of at most `limit` bytes. A larger tensor is a bucket by itself.

    To free its tensors, each dict is emptied when the next is asked for.
    """
    bucket: dict[str, Tensor] = {}
    bucket_bytes = 0
    for name, tensor in weights:
        if bucket and bucket_bytes + tensor.nbytes > limit:
            yield bucket
            bucket.clear()
            bucket_bytes = 0
        bucket[name] = tensor
        bucket_bytes += tensor.nbytes
    yield bucket


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write named tensors to `folder` as model.safetensors, or as several files with an index."""
    folder.mkdir(parents=True, exist_ok=True)
    host_weights = ((name, tensor.detach().cpu().contiguous()) for name, tensor in weights)
    # A file's final name includes the number of files, which is known only at the end.
    names_by_file: list[list[str]] = []
    total_bytes = 0
    for index, bucket in enumerate(buckets(host_weights, FILE_BYTES)):
        save_file(bucket, folder / f"{index}.part", metadata={"format": "pt"})
        names_by_file.append(list(bucket))
        total_bytes += sum(tensor.nbytes for tensor in bucket.values())

    file_count = len(names_by_file)
    if file_count == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(names_by_file):
        file_name = f"model-{index + 1:05}-of-{file_count:05}.safetensors"
        (folder / f"{index}.part").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index_text = json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index_text)


def _save_generation_config(model: PreparedModel, folder: Path) -> None:
    # Not save_pretrained, which refuses settings that from_pretrained accepts, such as top_k without do_sample.
    model.lm.generation_config.to_json_file(folder / "generation_config.json")


def _save_model_config(model: PreparedModel, folder: Path, dtype: str) -> None:
    config = streamed_config(unwrap_peft(model.outline))
    config.dtype = dtype
    config.save_pretrained(folder)


def _save_adapter_config(model: PreparedModel, folder: Path) -> None:
    active_adapters = model.module.active_adapters
    if callable(active_adapters):  # it is a method in transformers, and a property in peft
        active_adapters = active_adapters()
    config = copy.deepcopy(model.module.peft_config[active_adapters[0]])
    config.base_model_name_or_path = config.base_model_name_or_path or model.lm.name_or_path or None
    config.save_pretrained(folder)


def _save_adapter(model: PreparedModel, folder: Path, dtype: str) -> None:
    """Save through peft, which picks from a state dict what to write. Most of the base in it is placeholders."""
    gathered = _gather_adapter_weights(model, dtype)

    def write() -> None:
        state_dict = {}
        for name, tensor in model.outline.state_dict(keep_vars=True).items():
            state_dict[name] = gathered.get(tensor, tensor).detach()
        writer = meta_copy(model.outline)
        unwrap_peft(writer).generation_config = GenerationConfig()  # `_save_generation_config` writes the real one
        writer.save_pretrained(folder, state_dict=state_dict)

    model.ranks.on_first(write)


def _gather_adapter_weights(model: PreparedModel, dtype: str) -> dict[Tensor, Tensor]:
    """Gather to rank 0's host all that peft may write: the adapter, and in some cases the embeddings and the head.

    The keys are the placeholders of `model.outline`. Other ranks get an empty dict.
    """
    lm = unwrap_peft(model.outline)
    embedding_weights = set()
    for layer in (lm.get_input_embeddings(), lm.get_output_embeddings()):
        if layer is not None:
            embedding_weights.update(layer.parameters())
    gathered = {}
    for name, placeholder in model.outline.named_parameters():
        is_trained = placeholder.requires_grad
        if is_trained or is_adapter_weight(name, model.module) or placeholder in embedding_weights:
            full = model.whole(name)
            if model.ranks.rank == 0:
                gathered[placeholder] = full.to("cpu", getattr(torch, dtype) if is_trained else torch.float32)
    return gathered
