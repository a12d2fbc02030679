"""Writing a saved model or adapter again: in another dtype, or merged into its base."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM

from sharding.backends.replicated import Replicated
from sharding.distributed.ranks import Ranks
from sharding.errors import UserError, first_line
from sharding.models.loading import load_frozen
from sharding.models.lora import load_adapter_config
from sharding.models.metadata import load_config, load_processor_files, load_tokenizer
from sharding.models.model_files import build_on_meta, save_config
from sharding.models.saved_adapter import SavedAdapter
from sharding.models.sequence_classifier import ScalarHeadOptions
from sharding.options import SharderOptions
from sharding.source_arguments import with_arguments
from sharding.state.save_pretrained import (
    INFERENCE_FILES,
    save_inference_files,
    save_unsharded,
    write_adapter_weights,
    write_weights,
)
from sharding.state.weight_files import read_weights, weight_files

log = logging.getLogger("policy_zoo")


def export_model(
    source: Path, destination: Path, *, merge: bool, dtype: str, base_kwargs: Mapping[str, Any] | None = None
) -> None:
    """Write a saved model or adapter, with its tokenizer, generation config and processor, in one process.

    Args:
        source: A folder that `from_pretrained` loads, such as a finished run's. Its other files are left out.
        destination: An existing folder.
        merge: Whether to merge an adapter into its base.
        dtype: The name of the torch dtype to write.
        base_kwargs: The `--model_init_kwargs` with which an adapter's base is loaded to merge it.
    """
    is_adapter = (source / "adapter_config.json").exists()
    merges = is_adapter and merge
    if merges:
        merge_adapter(source, destination, dtype, base_kwargs)
    elif is_adapter:
        _copy_adapter(source, destination, dtype)
    else:
        _copy_model(source, destination, dtype)

    for name in INFERENCE_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, destination / name)
    has_tokenizer = (source / "tokenizer_config.json").exists()
    if has_tokenizer or merges:
        try:
            load_tokenizer(None, str(source)).save_pretrained(destination)
        except UserError:
            if has_tokenizer:
                raise
            log.warning("The export has no tokenizer, as neither %s nor its base has one.", source)


def merge_adapter(adapter: Path, destination: Path, dtype: str, base_kwargs: Mapping[str, Any] | None) -> None:
    """Load the adapter in the folder `adapter` with all of its base, and write the two as one model."""
    adapter_config = load_adapter_config(str(adapter))
    if getattr(adapter_config, "layer_replication", None):
        raise UserError("The adapter has layer_replication, whose layers share their base's weights. Drop --merge.")
    with Replicated(SharderOptions(), Ranks(use_cpu=True)) as sharder:
        head = ScalarHeadOptions() if adapter_config.task_type == "SEQ_CLS" else None
        source = with_arguments(str(adapter), base_kwargs or {})
        unsharded = load_frozen(source, sharder.options, sharder.ranks, AutoModelForCausalLM, False, head)
        model = sharder.frozen(unsharded)
        save_unsharded(model, destination, dtype)
        processor_files = load_processor_files(str(adapter), model.lm)
        save_inference_files(replace(model, processor_files=processor_files), destination)


def _copy_adapter(source: Path, destination: Path, dtype: str) -> None:
    try:
        weights = SavedAdapter(str(source), load_adapter_config(str(source))).weights
    except (OSError, ValueError, SafetensorError) as error:
        raise _unreadable(source, error) from error
    write_adapter_weights({key: tensor.clone() for key, tensor in weights.items()}, destination, dtype)
    shutil.copyfile(source / "adapter_config.json", destination / "adapter_config.json")


def _copy_model(source: Path, destination: Path, dtype: str) -> None:
    """Hold only one output file's weights in memory at a time. Buffers keep their dtype, as in a final model."""
    config = load_config(str(source), "the folder")
    outline = build_on_meta(str(source), config)
    buffer_names = {name.rpartition(".")[2] for name, _ in outline.named_buffers()}
    buffer_names -= {name.rpartition(".")[2] for name, _ in outline.named_parameters()}

    def cast(name: str, tensor: Tensor) -> Tensor:
        keeps_dtype = name.rpartition(".")[2] in buffer_names or not tensor.is_floating_point()
        return tensor if keeps_dtype else tensor.to(getattr(torch, dtype))

    write_weights(((name, cast(name, tensor)) for name, tensor in _read_weights(source)), destination)
    config.dtype = dtype
    save_config(outline, config, destination)


def _read_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        files = weight_files(str(folder))
        if not files:
            raise FileNotFoundError("a safetensors file is missing.")
        yield from read_weights(files)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise _unreadable(folder, error) from error


def _unreadable(folder: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read the weights in {folder}: {first_line(error)}\nExport one of the run's checkpoints.")
