"""Saving a random model with its tokenizer, once for all the workloads and trainers that use it."""

from __future__ import annotations

from benchmarks.gpu.rows import Data
from benchmarks.gpu.workloads import Shape, Workload
from benchmarks.speed.workloads import Row


def save_model(
    shape: Shape, workloads: dict[str, Workload], data: Data, device: str, folder: str
) -> dict[str, list[Row]]:
    """Write the model to `folder`, and return a step's rows for each of `workloads`, as they need its tokenizer."""
    from transformers import AutoTokenizer

    from benchmarks.gpu.tokenizer import make_tokenizer
    from benchmarks.gpu.weights import make_model

    tokenizer = make_tokenizer(data.texts, shape.vocab_size)
    tokenizer.save_pretrained(folder)
    make_model(shape, tokenizer.eos_token_id, tokenizer.pad_token_id, device).save_pretrained(folder)
    as_loaded = AutoTokenizer.from_pretrained(folder)
    return {name: data.step_rows(workload, as_loaded) for name, workload in workloads.items()}
