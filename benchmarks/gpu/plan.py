"""The pieces of the check, in order of value, and the time that each may take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.gpu.workloads import OURS, WORKLOADS

PARTS = ("tests", "offloading", "workloads", "profile")

# The cheapest first, then each sampler where speed has a target. Without flash-attn, continuous batching attends
# through a dense mask, so `generate` is the likelier to win.
_PEER_ORDER = (
    ("gpu-dpo", "trl"),
    ("gpu-grpo", "trl"),
    ("gpu-grpo-long", "trl"),
    ("gpu-grpo", "trl-continuous"),
    ("gpu-grpo-long", "trl-continuous"),
    ("gpu-lora", "trl"),
    ("gpu-lora", "trl-continuous"),
)
_MOST_FOR_ONE = 0.3  # of the whole time, so that a piece that hangs does not take the others with it
_KEPT_FOR_PROFILE = 0.12  # of the whole time


@dataclass(frozen=True)
class Piece:
    """What is saved, or given up, as a whole."""

    part: str
    workload: str = ""
    trainer: str = ""

    @property
    def name(self) -> str:
        return f"{self.workload}/{self.trainer}" if self.part == "workloads" else self.part

    @property
    def is_peer(self) -> bool:
        return self.part == "workloads" and self.trainer != OURS

    @property
    def flags(self) -> list[str]:
        """Those that select it alone."""
        flags = ["--parts", self.part]
        if self.workload:
            flags += ["--workloads", self.workload]
        if self.trainer:
            flags += ["--trainers", self.trainer]
        return flags


def plan(parts: Sequence[str], workloads: Sequence[str], trainers: Sequence[str]) -> list[Piece]:
    """The profile is of the first of `workloads`."""
    pieces = []
    if "tests" in parts:
        pieces.append(Piece("tests"))
    if "offloading" in parts:
        pieces.append(Piece("offloading"))
    if "workloads" in parts:
        for workload, trainer in [*((name, OURS) for name in WORKLOADS), *_PEER_ORDER]:
            if workload in workloads and trainer in trainers:
                pieces.append(Piece("workloads", workload, trainer))
    if "profile" in parts:
        pieces.append(Piece("profile", workloads[0]))
    return pieces


def allowance(piece: Piece, later: Sequence[Piece], left: float, whole: float) -> float:
    """Seconds for `piece`, which comes before `later`, when `left` of the check's `whole` seconds remain."""
    if not later:
        return left
    if not piece.is_peer:
        return min(left, _MOST_FOR_ONE * whole)
    if later[-1].part == "profile":
        return left - _KEPT_FOR_PROFILE * whole
    return left
