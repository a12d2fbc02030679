"""Choosing the micro-batch size, gradient checkpointing and the sequences in flight, so that a run fits its GPU."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rollout import CacheCapacity, RolloutOptions, preferred_microbatch_tokens, scored_tokens_at_once
from sharding import MemoryEstimate, ModelSize, RankLoad, Ranks, ShardingLayout, estimate_memory

USABLE_SHARE = 0.9  # of a card. The rest is for the CUDA context, fragmentation and the estimate's error
GPU_ROWS = 256  # sequences in flight. Beyond this, a decode step's time grows with their number
# Tokens times weights in a micro-batch: by calculation 0.2 s on an H100, to hide the host's time to launch it.
MICROBATCH_WORK = 1 << 44
EFFICIENT_TOKENS = 2048  # in a micro-batch, below which a GPU's matmuls slow down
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
        packed: Whether a prompt is computed once for its completions.
        whole_groups: Whether a group has to stay in one micro-batch.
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
    packed: bool = True
    whole_groups: bool = False

    @property
    def group_tokens(self) -> int:
        """The tokens of one packed group."""
        # The longest prompt and the longest completion may be of different rows.
        tokens = min(self.prompt_tokens + self.group_size * self.completion_tokens, self.group_size * self.longest)
        return max(self.longest, tokens)

    @property
    def unsplit_tokens(self) -> int:
        """The tokens that go into one micro-batch, however low its limit is."""
        if not self.whole_groups:
            return self.longest
        return self.group_tokens if self.packed else self.group_size * self.longest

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
class GpuRoom:
    """What a run may use of a GPU of `gpu_bytes`, beside a Rollout's engine that takes `engine_share` of it.

    With `engine_sleeps`, that engine gives its share back for the update.
    """

    gpu_bytes: float
    engine_share: float = 0.0
    engine_sleeps: bool = False

    @property
    def sampling(self) -> float:
        """The bytes while the run samples."""
        return (USABLE_SHARE - self.engine_share) * self.gpu_bytes

    @property
    def update(self) -> float:
        """The bytes during the update."""
        return USABLE_SHARE * self.gpu_bytes if self.engine_sleeps else self.sampling

    def holds(self, estimate: MemoryEstimate) -> bool:
        """Whether `estimate` fits."""
        return estimate.update_peak <= self.update and estimate.sampling_peak <= self.sampling


@dataclass(frozen=True)
class MemoryPlanner:
    """Estimates the memory of a `workload` for the policy `model` and its `reference` in a `layout`, and plans it.

    It never reads the free memory, so a resumed run gets the same plan, and with it the same rounding. `frozen`
    and `critic` are an algorithm's further models, and `reward_models` those among the rewards.
    """

    model: ModelSize
    reference: ModelSize | None
    layout: ShardingLayout
    workload: Workload
    frozen: Sequence[ModelSize] = ()
    critic: ModelSize | None = None
    reward_models: Sequence[ModelSize] = ()

    def estimate(self, plan: MemoryPlan) -> MemoryEstimate:
        """The bytes that a rank needs under `plan`."""
        work = self.workload
        row_tokens = self._row_tokens(plan)
        tokens = math.ceil(row_tokens / self._row_ranks)
        # Under sequence parallelism, a rank's slice may be all completions.
        completion_tokens = math.ceil(row_tokens * work.group_size * work.completion_tokens / work.group_tokens)
        chunk = scored_tokens_at_once(self.model.vocabulary, self.layout.on_gpu)
        keeps_prompt = self.model.trained and work.packed and row_tokens < work.group_tokens
        load = RankLoad(
            tokens=tokens,
            scored_tokens=min(tokens, completion_tokens, chunk),
            checkpointing=plan.checkpointing,
            kept_scores=0 if work.fused_attention else work.longest,
            kept_prompt_tokens=math.ceil(work.prompt_tokens / self._row_ranks) if keeps_prompt else 0,
        )
        if work.samples:
            cache = work.cache(plan.rows)
            load = replace(load, rows=cache.rows, cached_tokens=cache.tokens)
        estimate = estimate_memory(self.model, self.reference, self.layout, load, self.frozen, self.reward_models)
        if self.critic is None:
            return estimate
        # Its activations are held together with the policy's, as one loss depends on both.
        critic = estimate_memory(self.critic, None, self.layout, replace(load, scored_tokens=0, rows=0))
        return MemoryEstimate(**{use: size + getattr(critic, use) for use, size in vars(estimate).items()})

    @property
    def _row_ranks(self) -> int:
        return self.layout.options.sequence_parallel_size

    def _row_tokens(self, plan: MemoryPlan) -> int:
        """The most tokens in a micro-batch, with any kept prompt, over all the ranks that share it."""
        work = self.workload
        limit = plan.microbatch_tokens * self._row_ranks
        tokens = min(limit, self._row_ranks * work.prompts * work.group_tokens)
        preferred = preferred_microbatch_tokens(self.layout.on_gpu, self.layout.kind.lockstep or self._row_ranks > 1)
        if preferred:
            tokens = min(tokens, max(preferred, work.group_tokens))
        if work.prompt_tokens >= limit:  # then the completions get a quarter of the limit
            tokens = min(work.prompt_tokens + limit // 4, work.group_tokens)
        return max(tokens, work.unsplit_tokens)

    def choose(self, budget: float, tokens: int | None, checkpointing: bool | None, rows: int | None) -> MemoryPlan:
        """The fastest plan within `budget` bytes, or else the smallest. What is not None is the user's, and stays."""
        plans = list(self._candidates(budget, tokens, checkpointing, rows or GPU_ROWS))
        fitting = (plan for plan in plans if self.estimate(plan).update_peak <= budget)
        plan = next(fitting, plans[-1])
        if rows is None and self.workload.samples:
            fewer_rows = [replace(plan, rows=count) for count in (*range(GPU_ROWS, 0, -8), 4, 2, 1)]
            fitting = (plan for plan in fewer_rows if self.estimate(plan).sampling_peak <= budget)
            plan = next(fitting, replace(plan, rows=8))
        return plan

    def smallest_plans(self, rows: int) -> list[MemoryPlan]:
        """The smallest plan with `rows` in flight is one of these. A large micro-batch may need no kept prompt."""
        sizes = self._microbatch_sizes()
        return [MemoryPlan(size, checkpointing=True, rows=rows) for size in (sizes[-1], sizes[0])]

    def _candidates(
        self, budget: float, tokens: int | None, checkpointing: bool | None, rows: int
    ) -> Iterator[MemoryPlan]:
        """From fast to small. Recomputation adds a third to the update, so smaller micro-batches come first."""
        sizes = [tokens] if tokens else self._microbatch_sizes()
        if checkpointing is not None:
            yield from (MemoryPlan(size, checkpointing, rows) for size in sizes)
            return
        # Copying all of a layer's activations to the host takes longer than computing them again.
        options = replace(self.layout.options, activation_offloading=False)
        on_device = replace(self, layout=replace(self.layout, options=options))
        for size in sizes:
            plan = MemoryPlan(size, False, rows)
            if size >= min(self._efficient_tokens(), sizes[0]) and on_device.estimate(plan).update_peak <= budget:
                yield plan
                break
        yield from (MemoryPlan(size, True, rows) for size in sizes)

    def _efficient_tokens(self) -> int:
        """The smallest micro-batch that is faster than a large one with checkpointing."""
        work = self.workload
        least = SHARDED_TOKENS // 2 if self.layout.is_split else EFFICIENT_TOKENS
        prompt_tokens = work.prompt_tokens // self._row_ranks
        if work.packed:  # a prompt is computed once, but it counts towards each of its group's micro-batches
            return max(least, prompt_tokens + min(prompt_tokens, EFFICIENT_TOKENS))
        return max(least, 2 * prompt_tokens)

    def _microbatch_sizes(self) -> range:
        """Multiples of 1,024, from the size past which nothing is gained."""
        work = self.workload
        largest = min(max(MICROBATCH_WORK // self.model.weights, EFFICIENT_TOKENS), 32768)
        if self.layout.is_split:
            largest = max(largest, SHARDED_TOKENS)
        whole_group = min(work.group_tokens, 4 * work.prompt_tokens)  # which spares a long prompt's kept keys
        largest = max(largest, math.ceil(whole_group / self._row_ranks))
        return range(1024 * math.ceil(largest / 1024), 0, -1024)


def as_flags(values: Mapping[str, Any]) -> str:
    """`values`, by their flags' names, as they are typed."""
    return " ".join(f"--{name} {_as_word(value)}" for name, value in values.items())


def _as_word(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))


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
