"""Putting all ranks' outputs together, for an algorithm that looks at the whole step before the update."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from algos.trainer.model_outputs import ModelOutputs
from rollout import Completion, MicroBatch
from sharding import Ranks, download


def gather_outputs(
    completions: Sequence[Completion], own: Sequence[tuple[MicroBatch, ModelOutputs]], ranks: Ranks
) -> ModelOutputs:
    """The outputs for all `completions`, in order and on the host. `own` has this rank's micro-batches and outputs."""
    indices = {completion: index for index, completion in enumerate(completions)}
    sent = []
    for microbatch, outputs in own:
        if microbatch.groups:
            on_host = outputs.with_tensors([tensor.clone() for tensor in download(outputs.tensors())])
            sent.append(([indices[completion] for completion in microbatch.completions], on_host))
    received = [item for of_rank in ranks.gather(sent) for item in of_rank]

    by_index: dict[int, Tensor] = {}  # each [outputs, tokens]
    for microbatch_indices, outputs in received:
        lengths = [completions[index].length for index in microbatch_indices]
        parts = torch.stack(outputs.tensors()).split(lengths, dim=1)
        by_index.update(zip(microbatch_indices, parts, strict=True))
    in_order = torch.cat([by_index[indices[completion]] for completion in completions], dim=1)
    _, any_outputs = received[0]
    return any_outputs.with_tensors(in_order.unbind())
