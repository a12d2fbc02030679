"""The groups of a step that trains on a part of a batch, or on several batches."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from algos.trainer.step_schedule import BatchPart
from rollout import Completion, Group, completions_of


def regroup(
    parts: Sequence[BatchPart], batches: Mapping[int, list[Group]], seed: int, whole_groups: bool
) -> list[Group]:
    """The groups of a step that is made of `parts`."""
    seen: set[Completion] = set()
    by_part = []
    for part in parts:
        groups = narrowed_to(batches[part.batch], _completions_in(part, batches[part.batch], seed, whole_groups))
        for group in groups:  # two passes may meet in a step, and the update tells completions apart by identity
            group.completions = [copy.copy(item) if item in seen else item for item in group.completions]
        seen.update(completions_of(groups))
        by_part.append(groups)

    step_groups = [group for groups in by_part for group in groups]
    step_tokens = _trained_tokens(step_groups)
    step_length = sum(part.stop - part.start for part in parts)
    for part, groups in zip(parts, by_part, strict=True):
        expected_tokens = max(1, _trained_tokens(batches[part.batch])) * step_length / part.length
        for completion in completions_of(groups):
            completion.generation_weight = step_tokens / expected_tokens
    return step_groups


def _completions_in(part: BatchPart, batch: list[Group], seed: int, whole_groups: bool) -> set[Completion]:
    """A batch is shuffled once for all of its passes, so that a step has samples of many prompts."""
    units = [group.completions for group in batch]
    if not whole_groups:
        units = [[completion] for completion in completions_of(batch)]
    random.Random(f"batch {seed} {part.batch}").shuffle(units)
    chosen = units[len(units) * part.start // part.length : len(units) * part.stop // part.length]
    return {completion for unit in chosen for completion in unit}


def narrowed_to(groups: Sequence[Group], completions: set[Completion]) -> list[Group]:
    """Copies of those `groups` that have any of `completions`, with only those."""
    narrowed = [replace(group, completions=[c for c in group.completions if c in completions]) for group in groups]
    return [group for group in narrowed if group.completions]


def _trained_tokens(groups: Sequence[Group]) -> int:
    return sum(completion.trained_tokens for completion in completions_of(groups))
