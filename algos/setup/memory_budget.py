"""Fitting a run into memory: its plan, and what to change when memory runs out all the same."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from algos.base.algorithm import Algorithm
from algos.base.extra_models import critic_of, frozen_models_of
from algos.config.settings import Settings
from algos.data.splits import DatasetSplits
from algos.setup import memory_planner
from algos.setup.memory_planner import USABLE_SHARE, MemoryPlan, MemoryPlanner, Workload, default_plan
from rollout import Rollout, packs_by_default
from sharding import ModelSize, Sharder, ShardingLayout, UserError, adapter_of, first_line, load_config

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """One run's memory: its workload, the plan that fits it, and the flags that would take less. It reads no weights.

    Attributes:
        algorithm: It says what is sampled, and whether there is a reference.
        settings: The run's.
        data: Its lengths give the workload.
        sharder: It says how the models are laid out.
        model_config: The policy's.
        rollout_class: What samples.
    """

    algorithm: Algorithm
    settings: Settings
    data: DatasetSplits
    sharder: Sharder
    model_config: Any
    rollout_class: type[Rollout]

    @cached_property
    def planner(self) -> MemoryPlanner:
        """The planner for this run's models and workload."""
        lora = adapter_of(self.settings.run.model_name_or_path) or self.sharder.options.lora
        model = ModelSize.of(self.model_config, lora)
        ref_model = self.settings.reference.ref_model
        reference = None
        if self.algorithm.needs_reference and ref_model is not None:
            reference = ModelSize.of(load_config(ref_model, "--ref_model"))
        elif self.algorithm.needs_reference and not model.has_adapter:
            reference = model
        declared = self.algorithm.extra_models
        frozen = [ModelSize.of(load_config(item.source)) for item in frozen_models_of(declared)]
        critic = critic_of(declared)
        critic_size = model if critic else None
        if critic and critic.source is not None:
            critic_lora = adapter_of(critic.source) or self.sharder.options.lora
            critic_size = ModelSize.of(load_config(critic.source), critic_lora)
        return MemoryPlanner(model, reference, ShardingLayout.of(self.sharder), self._workload, frozen, critic_size)

    @cached_property
    def plan(self) -> MemoryPlan:
        """The flags' values, and for those that are left open, values that fit the GPU."""
        tokens = self.settings.memory.max_tokens_per_microbatch
        checkpointing = self.settings.sharder.gradient_checkpointing
        rows = self.settings.memory.max_sequences_in_flight
        gpu_bytes = memory_planner.device_memory(self.sharder.ranks)
        if gpu_bytes is None:
            return default_plan(tokens, checkpointing, rows)
        try:
            planner = self.planner
        except UserError as error:  # such as a model object of the user's own class. Loading finds any real fault
            plan = default_plan(tokens, checkpointing is not False, rows)
            log.warning("The run takes %s, as it has no memory estimate. %s", self.flags(plan), first_line(error))
            return plan

        budget = USABLE_SHARE * gpu_bytes - self._rollouts_share * gpu_bytes
        plan = planner.choose(budget, tokens, checkpointing, rows)
        peak = planner.estimate(plan).peak
        log.info("Memory: about %.0f of %.0f GB, with %s.", peak / 1e9, gpu_bytes / 1e9, self.flags(plan))
        if peak > budget:
            log.warning("The run may not fit. These take less: %s.", "; ".join(self._smaller_models()))
        return plan

    def flags(self, plan: MemoryPlan) -> str:
        """The flags that would give `plan`."""
        flags = f"--max_tokens_per_microbatch {plan.microbatch_tokens}"
        flags += f" --gradient_checkpointing {str(plan.checkpointing).lower()}"
        if self.algorithm.max_completion_length:
            flags += f" --max_sequences_in_flight {plan.rows}"
        return flags

    def advice(self) -> str:
        """What to change for the phase in which memory has just run out, the most promising first."""
        phase = self.sharder.ranks.clock.current
        if phase == "sampling":
            changes = self._less_sampling() + self._smaller_models()
        elif phase in ("forward_backward", "reference", "rewards"):
            changes = self._smaller_microbatches() + self._smaller_models()
        else:
            changes = self._smaller_models() + self._smaller_microbatches()
        changes.append("shorter texts or a smaller model")
        where = f"It ran out in the {phase} phase. " if phase else ""
        return f"{where}Try these, in this order:" + "".join(f"\n  {change}" for change in changes)

    @property
    def _rollouts_share(self) -> float:
        """Of each GPU, during the update."""
        return self.rollout_class.reserved_gpu_share(self.settings.rollout)

    def _has_fused_attention(self) -> bool:
        is_packed = packs_by_default(self.model_config) and self.settings.memory.logprob_path != "plain"
        has_kernel = self.sharder.bf16 or self.sharder.ranks.device.type == "cpu"
        softcap = getattr(self.model_config.get_text_config(), "attn_logit_softcapping", None)
        return is_packed and self.sharder.options.fast_kernels and has_kernel and not softcap

    @cached_property
    def _workload(self) -> Workload:
        algorithm = self.algorithm
        data = self.data
        world_size = self.sharder.ranks.size
        longest_answer = max(
            length - prompt_length
            for stats in data.stats
            for length, prompt_length in zip(stats.lengths, stats.prompt_lengths, strict=True)
        )
        samples_per_prompt = algorithm.num_generations
        if getattr(algorithm, "needs_greedy", False):
            samples_per_prompt += 1
        eval_chunk_rows = min(len(data.held_out), self.settings.evaluation.chunk_rows(world_size))
        return Workload(
            prompts=math.ceil(self.settings.training.batch_rows(algorithm.num_generations) / world_size),
            group_size=max(samples_per_prompt, data.answers_per_row),
            prompt_tokens=data.longest_prompt,
            completion_tokens=max(min(algorithm.max_completion_length, data.longest), longest_answer),
            longest=data.longest,
            samples=algorithm.max_completion_length > 0 and not self.rollout_class.foreign,
            eval_prompts=math.ceil(eval_chunk_rows / world_size),
            eval_group_size=getattr(algorithm, "num_generations_eval", None) or algorithm.num_generations,
            fused_attention=self._has_fused_attention(),
        )

    def _less_sampling(self) -> list[str]:
        work = self._workload
        changes = []
        rows = work.cache(self.plan.rows).rows if work.samples else self.plan.rows
        if rows > 1:
            changes.append(f"--max_sequences_in_flight {rows // 2} (it was {self.plan.rows})")
        if "weights" in self.sharder.splits and self.sharder.options.gather_for_generation and work.samples:
            changes.append("--gather_for_generation false")
        return changes

    def _smaller_microbatches(self) -> list[str]:
        work = self._workload
        changes = []
        tokens = min(self.plan.microbatch_tokens, work.prompts * work.group_tokens)
        if tokens > work.longest:  # a sequence is never cut
            fewer = max(tokens // 2, work.longest)
            changes.append(f"--max_tokens_per_microbatch {fewer} (it was {self.plan.microbatch_tokens})")
        if not self.plan.checkpointing:
            changes.append("--gradient_checkpointing true")
        return changes

    def _smaller_models(self) -> list[str]:
        options = self.sharder.options
        on_gpu = self.sharder.ranks.device.type == "cuda"
        has_lora = options.lora is not None
        has_ref_model = self.settings.reference.ref_model is not None
        has_separate_reference = self.algorithm.needs_reference and (has_ref_model or not has_lora)
        changes = []
        if on_gpu and self._rollouts_share:
            changes.append("--vllm_enable_sleep_mode true")
        has_frozen_models = has_separate_reference or bool(frozen_models_of(self.algorithm.extra_models))
        if on_gpu and has_frozen_models and not options.offload_frozen_models:
            changes.append("--offload_frozen_models true")
        if "weights" in self.sharder.splits or options.load_in_4bit:
            changes.append(f"more than {self.sharder.ranks.size} rank(s)")
        else:
            changes.append("--sharding fsdp2, on several ranks")
        if on_gpu and not options.cpu_offload and "cpu_offload" in self.sharder.supports:
            changes.append("--cpu_offload true")
        if not has_lora:
            changes.append("--use_peft true, which changes the result")
        elif not options.load_in_4bit:
            changes.append("--load_in_4bit true, which changes the result")
        return changes
