"""Writing a model as `from_pretrained` reads it."""

from __future__ import annotations

import copy
from pathlib import Path

import torch
from transformers import GenerationConfig

from sharding.model import Model


def save_model(model: Model, folder: Path, dtype: str) -> None:
    """Write the model, or its adapter, with its trained weights in `dtype`. The model itself stays in float32."""
    lm = model.lm
    has_adapter = bool(getattr(model.module, "peft_config", None))
    cast: dict[int, torch.Tensor] = {}  # by identity, so that tied weights stay one tensor
    state = {}
    for name, value in model.module.state_dict(keep_vars=True).items():
        if id(value) not in cast:
            saved = isinstance(value, torch.nn.Parameter) and (value.requires_grad or not has_adapter)
            cast[id(value)] = value.detach().to(getattr(torch, dtype)) if saved else value.detach()
        state[name] = cast[id(value)]

    # save_pretrained refuses generation settings that from_pretrained accepts, such as top_k without do_sample.
    generation, lm.generation_config = lm.generation_config, GenerationConfig()
    try:
        model.module.save_pretrained(folder, state_dict=state)
    finally:
        lm.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    if not has_adapter:
        config = copy.deepcopy(lm.config)
        config.dtype = dtype
        config.save_pretrained(folder)
