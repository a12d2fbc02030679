"""Choosing the micro-batch size, gradient checkpointing and the sequences in flight, so that a run fits its GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from rollout import CacheCapacity, RolloutOptions, preferred_microbatch_tokens, scored_tokens_at_once
from sharding import MemoryEstimate, ModelSize, RankLoad, Ranks, ShardingLayout, estimate_memory

USABLE_SHARE = 0.9  # of a card. The rest is for the CUDA context, fragmentation and the estimate's error
GPU_ROWS = 256  # sequences in flight. Beyond this, a decode step's time grows with their number
# Tokens times weights in a micro-batch: by calculation 0.2 s on an H100, to hide the host's time to launch it.
MICROBATCH_WORK = 1 << 44
SHARDED_TOKENS = 8192  # from which a layer computes for longer than its gather and its reduction take


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One rank's share of a step, at its largest.

    Attributes:
        prompts: The prompts in a step.
        group_size: The completions for each prompt.
        prompt_tokens: The longest prompt.
        completion_tokens: The longest completion.
        longest: The longest prompt and completion together.
        samples: Whether the built-in sampler runs, and so needs a KV cache.
        eval_prompts: The prompts in one chunk of an evaluation.
        eval_group_size: The completions for each of those.
        fused_attention: Whether attention runs in a kernel that keeps no scores.
    """

    prompts: int
    group_size: int
    prompt_tokens: int
    completion_tokens: int
    longest: int
    samples: bool
    eval_prompts: int = 0
    eval_group_size: int = 1
    fused_attention: bool = True

    @property
    def group_tokens(self) -> int:
        """The tokens of one packed group."""
        return max(self.longest, self.prompt_tokens + self.group_size * self.completion_tokens)

    def cache(self, rows: int) -> CacheCapacity:
        """The larger of a step's KV cache and an evaluation's, with so many `rows` in flight."""
        calls = [(self.prompts, self.group_size), (max(1, self.eval_prompts), self.eval_group_size)]
        caches = [CacheCapacity.of(*call, self.prompt_tokens, self.completion_tokens, rows) for call in calls]
        return max(caches, key=lambda cache: cache.tokens)


@dataclass(frozen=True)
class MemoryPlan:
    """The values of `--max_tokens_per_microbatch`, `--gradient_checkpointing` and `--max_sequences_in_flight`."""

    microbatch_tokens: int
    checkpointing: bool
    rows: int


@dataclass(frozen=True)
class MemoryPlanner:
    """Estimates the memory of a `workload` for the policy `model` and its `reference` in a `layout`, and plans it.

    It never reads the free memory, so a resumed run gets the same plan, and with it the same rounding. `frozen`
    and `critic` are an algorithm's further models.
    """

    model: ModelSize
    reference: ModelSize | None
    layout: ShardingLayout
    workload: Workload
    frozen: Sequence[ModelSize] = ()
    critic: ModelSize | None = None

    def estimate(self, plan: MemoryPlan) -> MemoryEstimate:
        """The bytes that a rank needs under `plan`."""
        work = self.workload
        tokens = min(plan.microbatch_tokens, work.prompts * work.group_tokens)
        preferred = preferred_microbatch_tokens(self.layout.on_gpu, self.layout.kind.lockstep)
        if preferred:
            tokens = min(tokens, max(preferred, work.group_tokens))
        tokens = max(tokens, work.longest)  # a sequence is never cut
        completion_share = work.group_size * work.completion_tokens / work.group_tokens
        chunk = scored_tokens_at_once(self.model.vocabulary, self.layout.on_gpu)
        scored_tokens = min(math.ceil(tokens * completion_share), chunk)
        load = RankLoad(
            tokens=tokens,
            scored_tokens=scored_tokens,
            checkpointing=plan.checkpointing,
            kept_scores=0 if work.fused_attention else work.longest,
        )
        if work.samples:
            cache = work.cache(plan.rows)
            load = replace(load, rows=cache.rows, cached_tokens=cache.tokens)
        return self._with_further_models(estimate_memory(self.model, self.reference, self.layout, load), load)

    def _with_further_models(self, estimate: MemoryEstimate, load: RankLoad) -> MemoryEstimate:
        for frozen in self.frozen:
            frozen_bytes = estimate_memory(self.model, frozen, self.layout, load).reference
            estimate = replace(estimate, reference=estimate.reference + frozen_bytes)
        if self.critic is None:
            return estimate
        # Its activations are held together with the policy's, as one loss depends on both.
        critic = estimate_memory(self.critic, None, self.layout, replace(load, scored_tokens=0, rows=0))
        return MemoryEstimate(**{use: size + getattr(critic, use) for use, size in asdict(estimate).items()})

    def choose(self, budget: float, tokens: int | None, checkpointing: bool | None, rows: int | None) -> MemoryPlan:
        """The fastest plan within `budget` bytes, or else the smallest. What is not None is the user's, and stays."""
        plans = list(self._candidates(tokens, checkpointing, rows or GPU_ROWS))
        fitting = (plan for plan in plans if self.estimate(plan).update_peak <= budget)
        plan = next(fitting, plans[-1])
        if rows is None and self.workload.samples:
            while plan.rows > 8 and self.estimate(plan).sampling_peak > budget:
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
    """The plan on a CPU, or without an estimate. What is not None is the user's, and stays."""
    return MemoryPlan(
        microbatch_tokens=tokens or RolloutOptions.max_tokens_per_microbatch,
        checkpointing=bool(checkpointing),
        rows=rows or RolloutOptions.max_sequences_in_flight,
    )


def device_memory(ranks: Ranks) -> float | None:
    """The bytes of the run's smallest GPU, or None on CPUs."""
    if ranks.device.type != "cuda":
        return None
    return min(ranks.gather(torch.cuda.get_device_properties(ranks.device).total_memory))
