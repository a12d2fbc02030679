"""Fetching a step's per-token values from the device, and from the other ranks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout import Completion
from sharding import Ranks, download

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


def share_scores(completions: Sequence[Completion], name: str, ranks: Ranks) -> None:
    """Give all ranks the host tensor `name` of each of `completions` that any rank has it for."""
    tensors = [getattr(completion, name) for completion in completions]
    if ranks.size == 1 or not ranks.any(any(tensor is None for tensor in tensors)):
        return
    own = {index: _as_array(tensor) for index, tensor in enumerate(tensors) if tensor is not None}
    for of_rank in ranks.gather(own):
        for index, values in of_rank.items():
            setattr(completions[index], name, torch.from_numpy(values))


def fetch_scores(completions: Sequence[Completion], wanted: Sequence[Completion], ranks: Ranks) -> None:
    """Give the `wanted` completions the tensors that they lack here, and that another rank has computed for them.

    `completions` is the same list in every rank, and `wanted` are those of them that this rank needs.
    """
    if ranks.size == 1:
        return

    def own_tensor(key: tuple[int, str]) -> NDArray[np.float32] | None:
        index, name = key
        tensor = getattr(completions[index], name)
        return None if tensor is None else _as_array(tensor)

    needed = set(wanted)
    lacking = [
        (index, name)
        for index, completion in enumerate(completions)
        if completion in needed
        for name in _TENSOR_FIELDS
        if getattr(completion, name) is None
    ]
    for (index, name), values in ranks.fetch(lacking, own_tensor).items():
        setattr(completions[index], name, torch.from_numpy(values))


def _as_array(tensor: Tensor) -> NDArray[np.float32]:
    """Pickling a tensor that is a part of another would send all of that."""
    return tensor.detach().float().cpu().numpy()
