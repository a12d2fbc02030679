"""Saving a model so that `from_pretrained` loads it. Every rank helps to gather the weights, and rank 0 writes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from sharding.models.adapter_layout import AdapterLayout
from sharding.models.lora import absolute_if_local, is_classifier, unwrap_peft
from sharding.models.model_files import save_config
from sharding.models.multimodal import PROCESSOR_FILES, MultimodalWrapper, source_config
from sharding.models.prepared_model import PreparedModel
from sharding.source_arguments import arguments_of
from sharding.state.left_out_weights import LeftOutWeights
from sharding.state.weight_stream import stream_weights, streamed_config

FILE_BYTES = 1 << 30  # the size limit of a safetensors file, all of whose tensors are in memory at once
SOURCE_MODEL = "source_model.json"  # in a checkpoint of a language model: the model that has its left-out weights
INFERENCE_FILES = ("generation_config.json", *PROCESSOR_FILES)


def save_model(model: PreparedModel, folder: Path, dtype: str) -> None:
    """Save the model, or only its adapter, with the trained weights in `dtype`. The model itself is not cast."""
    if model.adapter_layout and not is_classifier(model.lm):
        _save_adapter(model, model.adapter_layout, folder, dtype)
    else:
        save_unsharded(model, folder, dtype)
    model.ranks.on_first(lambda: save_inference_files(model, folder))


def save_configs(model: PreparedModel, folder: Path) -> None:
    """Save all that `save_model` does but the weights. No other rank is involved."""
    save_inference_files(model, folder)
    if model.adapter_layout:
        model.adapter_layout.config.save_pretrained(folder)
    if is_classifier(model.lm):
        _save_model_config(model, folder, "float32")
    elif not model.adapter_layout:
        _save_model_config(model, folder, "float32")
        if MultimodalWrapper.around(model.lm, source_config(model.lm)):
            name = absolute_if_local(model.lm.name_or_path)
            revision = arguments_of(name).get("revision")
            (folder / SOURCE_MODEL).write_text(json.dumps({"name": name, "revision": revision} if revision else name))


def save_inference_files(model: PreparedModel, folder: Path) -> None:
    """Save the generation config as it is now, and the processor's files."""
    if not is_classifier(model.lm):
        # Not save_pretrained, which refuses settings that from_pretrained accepts, such as top_k without do_sample.
        model.lm.generation_config.to_json_file(folder / "generation_config.json")
    for name, content in model.processor_files.items():
        (folder / name).write_bytes(content)


def save_unsharded(model: PreparedModel, folder: Path, dtype: str) -> None:
    """Save the full model and its config, with any adapter merged in. Buffers keep their own dtype."""
    buffer_ids = {id(buffer) for buffer in model.outline.buffers()}
    torch_dtype = getattr(torch, dtype)

    def cast(tensor: Tensor) -> Tensor:
        return tensor if id(tensor) in buffer_ids else tensor.to(torch_dtype)

    def write(weights: Iterable[tuple[str, Tensor]]) -> None:
        left_out = LeftOutWeights.of(model.lm)
        if left_out:
            weights = left_out.added_to(weights)
        cast_weights = ((name, cast(tensor)) for name, tensor in weights)
        write_weights(cast_weights, folder)
        _save_model_config(model, folder, dtype, left_out)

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


def write_adapter_weights(weights: Mapping[str, Tensor], folder: Path, dtype: str) -> None:
    """Write tensors, by their keys in peft's file, to `folder` in `dtype`."""
    cast = {key: tensor.to(getattr(torch, dtype)).contiguous() for key, tensor in weights.items()}
    save_file(cast, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _save_model_config(model: PreparedModel, folder: Path, dtype: str, left_out: LeftOutWeights | None = None) -> None:
    config = streamed_config(unwrap_peft(model.outline))
    config.dtype = dtype
    if left_out:
        config = left_out.config_around(config)
        config.dtype = dtype
    save_config(model.lm, config, folder)


def _save_adapter(model: PreparedModel, layout: AdapterLayout, folder: Path, dtype: str) -> None:
    gathered = {}
    for key, name in layout.names.items():
        full = model.whole(name) if name in model.weights else model.module.get_buffer(name)
        if model.ranks.rank == 0:
            gathered[key] = full.to("cpu", copy=True)  # safetensors refuses tied weights that share memory

    def write() -> None:
        layout.config.save_pretrained(folder)
        write_adapter_weights(gathered, folder, dtype)

    model.ranks.on_first(write)
