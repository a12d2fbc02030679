"""Fetching a step's per-token values from the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout import Completion
from sharding import download

_TENSOR_FIELDS = ("old_logps", "ref_logps", "gap")


def move_scores_to_host(completions: Sequence[Completion], others: Sequence[Tensor] = ()) -> list[Tensor]:
    """Move the tensors of `completions` to the host, and return host copies of `others`, with one wait for all."""
    places = []
    tensors = []
    for completion in completions:
        for name in _TENSOR_FIELDS:
            tensor = getattr(completion, name)
            if tensor is not None and not tensor.is_cpu:
                places.append((completion, name))
                tensors.append(tensor)

    flat = torch.cat(tensors) if tensors else torch.empty(0)
    flat_on_host, *others_on_host = download([flat, *others])
    on_host = flat_on_host.split([len(tensor) for tensor in tensors])
    for (completion, name), tensor in zip(places, on_host, strict=True):
        setattr(completion, name, tensor)
    return others_on_host
