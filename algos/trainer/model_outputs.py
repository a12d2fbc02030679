"""What the models give for some completions, and the `Batch` that is made of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from rollout import Completion, MicroBatch
from sharding import upload


@dataclass(frozen=True, kw_only=True)
class ModelOutputs:
    """Flat tensors of [completion tokens], under their names in `Batch`. `optional` has entropy and values."""

    logps: Tensor
    optional: Mapping[str, Tensor] = field(default_factory=dict)
    frozen_logps: Mapping[str, Tensor] = field(default_factory=dict)
    from_logits: Mapping[str, Tensor] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        """All of them, in a fixed order."""
        return [self.logps, *self.optional.values(), *self.frozen_logps.values(), *self.from_logits.values()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> ModelOutputs:
        """Outputs of the same names, with other `tensors`, which are in the order of `self.tensors()`."""
        remaining = iter(tensors)
        return ModelOutputs(
            logps=next(remaining),
            optional={name: next(remaining) for name in self.optional},
            frozen_logps={name: next(remaining) for name in self.frozen_logps},
            from_logits={name: next(remaining) for name in self.from_logits},
        )


def make_batch(
    algorithm: Algorithm,
    microbatch: MicroBatch,
    outputs: ModelOutputs,
    totals: dict[str, float],
    statistics: Mapping[str, float],
) -> Batch:
    """Pad the `outputs` for `microbatch`. A completion that has no old log-probs yet gets the present ones."""
    completions = microbatch.completions
    old_logps = []
    ref_logps = []
    for completion, present in zip(completions, microbatch.split(outputs.logps.detach()), strict=True):
        # The first pass sees the weights that sampled, so old log-probs need no pass of their own.
        if completion.old_logps is None:
            completion.old_logps = present
        old_logps.append(completion.old_logps)
        ref_logps.append(completion.old_logps if completion.ref_logps is None else completion.ref_logps)

    flat_mask = np.concatenate([completion.mask_array for completion in completions])
    padded = outputs.with_tensors([microbatch.pad(flat) for flat in outputs.tensors()])
    optional: dict[str, object] = dict(padded.optional)
    if algorithm.needs_columns:
        optional["columns"] = [group.columns for group in microbatch.groups for _ in group.completions]
    return Batch(
        logps=padded.logps,
        old_logps=microbatch.pad(microbatch.concatenate(old_logps)),
        ref_logps=microbatch.pad(microbatch.concatenate(ref_logps)),
        mask=microbatch.pad(upload(flat_mask, microbatch.device)),
        advantages=_advantages(microbatch),
        totals=totals,
        statistics=statistics,
        frozen_logps=padded.frozen_logps,
        from_logits=padded.from_logits,
        completions=completions,
        optional=optional,
    )


def _advantages(microbatch: MicroBatch) -> Tensor:
    completions = microbatch.completions
    if all(completion.token_advantages is None for completion in completions):
        return upload([[completion.advantage or 0.0] for completion in completions], microbatch.device)
    flat = [float(advantage) for completion in completions for advantage in _token_advantages(completion)]
    return microbatch.pad(upload(flat, microbatch.device))


def _token_advantages(completion: Completion) -> list[float]:
    if completion.token_advantages is None:
        return [completion.advantage or 0.0] * completion.length
    return completion.token_advantages
