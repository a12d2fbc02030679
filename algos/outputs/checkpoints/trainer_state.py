"""Where a run stands between two steps, apart from its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout import Group, Request, Sampling


@dataclass(frozen=True)
class SavedRow:
    """A row's samples as a `group`, and those of its `scores` that are known, as `ScoringJob.stored` gives them."""

    group: Group
    scores: dict[str, Any] | None


@dataclass(frozen=True)
class SavedBatch:
    """A batch that has been sampled ahead of its step.

    Attributes:
        position: Where its rows start in the stream of training rows.
        requests: What was sampled for each row.
        sampling: With which settings.
        rows: By their indices, this rank's rows, or as they are read from a checkpoint, all.
    """

    position: int
    requests: list[Request]
    sampling: Sampling
    rows: Mapping[int, SavedRow]


@dataclass(frozen=True, kw_only=True)
class TrainerState:
    """All that a resume needs beside the weights and the optimizer state. `state_schema.py` stores it.

    Attributes:
        step: The steps that are done.
        applied_updates: Those of them that changed the weights. A step with NaN or inf does not.
        last_applied_step: The last step that did.
        critic_updates: The steps that changed the critic's weights.
        rows_drawn: The position in the stream of training rows, before those of any batch that is in flight.
        num_tokens: The tokens so far, as TRL counts them.
        metrics: The last step's row of metrics.jsonl.
        groups: The batch that the next step goes on with, if it has further parts or passes.
        group_metrics: The rewards and lengths of the newest groups.
        sampled_finite: Whether the logits were finite while those groups were sampled.
        in_flight: The batches that `--max_staleness` has sampled ahead. During a run, the `Lookahead` has them.
        rows_reserved: With those, the position in the stream after their rows.
        rng_states: This rank's global random generators, from which only users' code draws.
        origin: After a resume with other batch sizes, the steps and the scheduled rows before those.
        plug_ins: The encoded states of the algorithm, the rewards and the callbacks, by their names. Each has a list
            for this rank's copies, or as it is read from a checkpoint, for those of all ranks.
    """

    step: int = 0
    applied_updates: int = 0
    last_applied_step: int = 0
    critic_updates: int = 0
    rows_drawn: int = 0
    num_tokens: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    group_metrics: dict[str, float] = field(default_factory=dict)
    sampled_finite: bool = True
    in_flight: list[SavedBatch] = field(default_factory=list)
    rows_reserved: int = 0
    rng_states: dict[str, Any] = field(default_factory=dict)
    origin: list[int] = field(default_factory=list)
    plug_ins: dict[str, list[Any]] = field(default_factory=dict)
