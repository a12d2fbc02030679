"""The memory plan: the micro-batch, gradient checkpointing and the rows in flight, where the flags leave them open."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from algos.loop.rounds import ENOUGH_ON_A_CPU
from rollout.builtin.cache import Capacity
from rollout.logprobs.head import chunk_logits
from rollout.options import Options as RolloutOptions
from sharding.launch.ranks import Ranks
from sharding.models.estimate import Estimate, Layout, Load, ModelSize, estimate_memory

USABLE_SHARE = 0.9  # of a card. The rest is for the CUDA context, fragmentation and the estimate's error
GPU_ROWS = 256  # beyond this a decode step's time grows with its rows
# Tokens times weights in a micro-batch: by calculation 0.2 s on an H100, to hide the host's time to launch it.
MICROBATCH_WORK = 1 << 44
SHARDED_TOKENS = 8192  # from which a layer computes for longer than its gather and its reduction take


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One rank's share of a step, at its largest."""

    prompts: int
    group_size: int  # completions for each prompt
    prompt_tokens: int
    completion_tokens: int
    longest: int  # prompt and completion together
    samples: bool  # with the built-in sampler
    eval_prompts: int = 0  # an evaluation samples for all of its rows in one call
    eval_group_size: int = 1
    fused_attention: bool = True

    @property
    def group_tokens(self) -> int:
        return max(self.longest, self.prompt_tokens + self.group_size * self.completion_tokens)

    def cache(self, rows: int) -> Capacity:
        """The larger of a step's KV cache and an evaluation's, with so many rows in flight."""
        calls = [(self.prompts, self.group_size), (max(1, self.eval_prompts), self.eval_group_size)]
        caches = [Capacity.of(*call, self.prompt_tokens, self.completion_tokens, rows) for call in calls]
        return max(caches, key=lambda cache: cache.tokens)


@dataclass(frozen=True)
class MemoryPlan:
    microbatch_tokens: int
    checkpointing: bool
    rows: int


@dataclass(frozen=True)
class Planner:
    """It reads no free memory, so a resumed run gets the same plan and rounds in the same way."""

    model: ModelSize
    reference: ModelSize | None
    layout: Layout
    workload: Workload

    def estimate(self, plan: MemoryPlan) -> Estimate:
        work = self.workload
        tokens = min(plan.microbatch_tokens, work.prompts * work.group_tokens)
        if not (self.layout.on_gpu or self.layout.kind.lockstep):
            tokens = min(tokens, max(ENOUGH_ON_A_CPU, work.group_tokens))
        tokens = max(tokens, work.longest)
        completion_share = work.group_size * work.completion_tokens / work.group_tokens
        chunk = max(1, chunk_logits(self.layout.on_gpu) // self.model.vocabulary)
        scored_tokens = min(math.ceil(tokens * completion_share), chunk)
        load = Load(
            tokens=tokens,
            scored_tokens=scored_tokens,
            checkpointing=plan.checkpointing,
            kept_scores=0 if work.fused_attention else work.longest,
        )
        if work.samples:
            cache = work.cache(plan.rows)
            load = replace(load, rows=cache.rows, cached_tokens=cache.tokens)
        return estimate_memory(self.model, self.reference, self.layout, load)

    def choose(self, budget: float, tokens: int | None, checkpointing: bool | None, rows: int | None) -> MemoryPlan:
        """The fastest plan within `budget` bytes, or else the smallest. What is not None is the user's, and stays."""
        plans = list(self._candidates(tokens, checkpointing, rows or GPU_ROWS))
        plan = next((plan for plan in plans if self.estimate(plan).update_peak <= budget), plans[-1])
        while rows is None and plan.rows > 8 and self.workload.samples and self.estimate(plan).sampling_peak > budget:
            plan = replace(plan, rows=plan.rows - 8)
        return plan

    def _candidates(self, tokens: int | None, checkpointing: bool | None, rows: int) -> Iterator[MemoryPlan]:
        """From fast to small. Recomputation adds a third to the update, so smaller micro-batches come first."""
        sizes = [tokens] if tokens else self._microbatch_sizes()
        efficient = max(2048, 2 * self.workload.prompt_tokens)  # with less, a group's prompt is computed too often
        if self.layout.is_split:
            efficient = max(efficient, SHARDED_TOKENS // 2)
        for size in sizes:
            if checkpointing is False or (checkpointing is None and size >= min(efficient, sizes[0])):
                yield MemoryPlan(size, False, rows)
        if checkpointing is not False:
            yield from (MemoryPlan(size, True, rows) for size in sizes)

    def _microbatch_sizes(self) -> list[int]:
        """Multiples of 1,024, from the size past which nothing is gained."""
        work = self.workload
        largest = min(max(MICROBATCH_WORK // self.model.weights, 2048), 32768)
        if self.layout.is_split:
            largest = max(largest, SHARDED_TOKENS)
        largest = max(largest, min(work.group_tokens, 4 * work.prompt_tokens))  # a long prompt is worth a whole group
        return list(range(1024 * math.ceil(largest / 1024), 0, -1024))


def default_plan(tokens: int | None, checkpointing: bool | None, rows: int | None) -> MemoryPlan:
    """Without an estimate."""
    defaults = RolloutOptions()
    return MemoryPlan(
        tokens or defaults.max_tokens_per_microbatch, bool(checkpointing), rows or defaults.max_sequences_in_flight
    )


def device_memory(ranks: Ranks) -> float | None:
    """The bytes of the run's smallest GPU, or None on CPUs."""
    if ranks.device.type != "cuda":
        return None
    return min(ranks.gather(torch.cuda.get_device_properties(ranks.device).total_memory))
