"""How much work and memory the log-prob path takes, for planning and for metrics. No weights are needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rollout.groups import Group
from rollout.logprobs.chunked_head import chunk_logits
from rollout.logprobs.packed import PackedBatch
from rollout.logprobs.path_selection import PACKED_MODEL_TYPES

CPU_MICROBATCH_TOKENS = 512  # on a CPU, more take memory and make the matmuls hardly faster


def unique_tokens(groups: Sequence[Group]) -> int:
    """The tokens in `groups`, if each prompt, and the prefix that all prompts share, counts once."""
    return PackedBatch.cost(groups)


def packs_by_default(config: Any) -> bool:
    """Whether a model with this `config` is among those that `--logprob_path auto` packs."""
    return config.model_type in PACKED_MODEL_TYPES


def scored_tokens_at_once(vocabulary: int, on_gpu: bool) -> int:
    """The tokens in one chunk of an LM head with `vocabulary` outputs. Chunks are larger if `on_gpu`."""
    return max(1, chunk_logits(on_gpu) // vocabulary)


def preferred_microbatch_tokens(on_gpu: bool, lockstep: bool) -> int | None:
    """The size past which a micro-batch grows only to share a prompt, or None if larger is always better.

    Args:
        on_gpu: Whether the run is on GPUs.
        lockstep: The Sharder's attribute of that name. If it is set, each micro-batch costs communication.
    """
    return None if on_gpu or lockstep else CPU_MICROBATCH_TOKENS
