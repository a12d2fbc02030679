"""Fitting a run into memory: its plan, and what to change when memory runs out all the same."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from transformers import AutoModelForSequenceClassification

from algos.base.algorithm import Algorithm
from algos.base.extra_models import critic_of, frozen_models_of
from algos.config.settings import Settings
from algos.data.splits import DatasetSplits
from algos.setup.extra_model_checks import sequence_parallel_limits
from algos.setup.memory_engine import EngineMemory
from algos.setup.memory_hardware import Hardware
from algos.setup.memory_planner import GpuRoom, MemoryPlan, MemoryPlanner, Workload, default_plan
from algos.setup.memory_search import FlagSearch
from rollout import Rollout, SequenceParallelLimits, packs_by_default
from sharding import ModelSize, Sharder, ShardingLayout, UserError, adapter_of, first_line, load_config

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """One run's memory: its workload, the plan that fits it, and the flags that would take less. It reads no weights.

    Attributes:
        algorithm: It says what is sampled, and whether there is a reference.
        settings: The run's.
        data: Its lengths give the workload.
        hardware: What the run is planned for.
        sharder: What `hardware` has opened.
        model_config: The policy's.
        rollout_class: What samples.
        reward_configs: Each reward model's config, by its name.
    """

    algorithm: Algorithm
    settings: Settings
    data: DatasetSplits
    hardware: Hardware
    sharder: Sharder
    model_config: Any
    rollout_class: type[Rollout]
    reward_configs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def layout(self) -> ShardingLayout:
        """How the models are held."""
        return self.hardware.layout(self.settings.sharder, self.sharder)

    @cached_property
    def room(self) -> GpuRoom:
        """What the run may use of each GPU."""
        options = self.settings.rollout
        engine_share = self.rollout_class.reserved_gpu_share(replace(options, vllm_enable_sleep_mode=False))
        engine_sleeps = not self.rollout_class.reserved_gpu_share(options)
        return GpuRoom(self.hardware.gpu_bytes or 0, engine_share, engine_sleeps)

    @cached_property
    def planner(self) -> MemoryPlanner:
        """The planner for this run's models and workload."""
        lora = adapter_of(self.settings.run.model_name_or_path) or self.settings.sharder.lora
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
            critic_lora = adapter_of(critic.source) or self.settings.sharder.lora
            critic_size = ModelSize.of(load_config(critic.source), critic_lora)
        reward_models = list(self.reward_sizes.values())
        return MemoryPlanner(model, reference, self.layout, self._workload, frozen, critic_size, reward_models)

    @cached_property
    def reward_sizes(self) -> dict[str, ModelSize]:
        """Those of the reward models that can be built from their config, by name."""
        sizes = {}
        for name, config in self.reward_configs.items():
            with suppress(UserError):  # such as one with remote code. --check names it
                sizes[name] = ModelSize.of(config, kind=AutoModelForSequenceClassification)
        return sizes

    @cached_property
    def engine(self) -> EngineMemory:
        """What the Rollout's engine needs, if `room` has one."""
        return EngineMemory.of(self.planner, self.settings.rollout)

    @cached_property
    def plan(self) -> MemoryPlan:
        """The flags' values, and for those that are left open, values that fit the GPU."""
        tokens = self.settings.memory.max_tokens_per_microbatch
        checkpointing = self.settings.sharder.gradient_checkpointing
        rows = self.settings.memory.max_sequences_in_flight
        gpu_bytes = self.hardware.gpu_bytes
        if gpu_bytes is None:
            return default_plan(tokens, checkpointing, rows)
        try:
            planner = self.planner
        except UserError as error:  # such as a model object of the user's own class. Loading finds any real fault
            plan = default_plan(tokens, checkpointing is not False, rows)
            log.warning("The run takes %s, as it has no memory estimate. %s", self.flags(plan), first_line(error))
            return plan

        plan = planner.choose(self.room.update, tokens, checkpointing, rows)
        if self.settings.run.check:  # which prints all this and more
            return plan
        estimate = planner.estimate(plan)
        log.info("Memory: about %.0f of %.0f GB, with %s.", estimate.peak / 1e9, gpu_bytes / 1e9, self.flags(plan))
        if not self.room.holds(estimate):
            changes = self._less_of_a_sequence() + self._smaller_models()
            log.warning("The run may not fit. --check finds flags that do. These take less: %s.", "; ".join(changes))
        return plan

    def search(self) -> FlagSearch:
        """The search for flags that fit the GPUs, beside an engine whose share is enough for it."""
        sizes = self._sequence_parallel_limits.sizes
        room = replace(self.room, engine_share=self.engine.share_for(self.room))
        return FlagSearch(planner=self.planner, room=room, sequence_parallel_sizes=sizes)

    def other_methods(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The names and the flags of what would take less memory by changing the result, the smallest change first."""
        settings = self.settings
        options = settings.sharder
        if settings.checkpoints.resume_from_checkpoint:  # a checkpoint would be of no use to any of them
            return
        if options.has_8bit_moments:
            yield "32-bit AdamW", {"optim": "adamw"}
        if settings.reference.sync_ref_model and settings.reference.ref_model is not None:  # which rules out LoRA
            return
        lora_flags = {}
        if self.algorithm.trains and not self.planner.model.has_adapter:
            lora_flags = {"use_peft": True}
            yield "LoRA", lora_flags
        if not isinstance(settings.run.model_name_or_path, str):  # a model object is loaded already
            return
        if not options.load_in_4bit:
            yield "A 4-bit base", lora_flags | {"load_in_4bit": True}
        if not (options.load_in_4bit and options.use_bnb_nested_quant):
            nested_flags = {"load_in_4bit": True, "use_bnb_nested_quant": True}
            yield "A 4-bit base with quantized scales", lora_flags | nested_flags

    def with_flags(self, flags: Mapping[str, Any]) -> Self:
        """The budget of the same run with `flags`, which are those of one of `other_methods`."""
        lora = replace(self.settings.lora, use_peft=flags.get("use_peft", self.settings.lora.use_peft))
        options = replace(self.settings.sharder, **{name: flags[name] for name in flags.keys() - {"use_peft"}})
        options = replace(options, lora=lora.adapter(options.load_in_4bit))
        return replace(self, settings=replace(self.settings, lora=lora, sharder=options))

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
            changes = self._smaller_microbatches() + self._less_of_a_sequence() + self._smaller_models()
        else:
            changes = self._smaller_models() + self._smaller_microbatches() + self._less_of_a_sequence()
        changes.append("shorter texts or a smaller model")
        where = f"It ran out in the {phase} phase. " if phase else ""
        return f"{where}Try these, in this order:" + "".join(f"\n  {change}" for change in changes)

    @cached_property
    def _sequence_parallel_limits(self) -> SequenceParallelLimits:
        return sequence_parallel_limits(self.algorithm, self.settings, self.model_config, self.data.longest)

    def _is_packed(self) -> bool:
        request = self.settings.memory.logprob_path
        can_pack = request == "packed" or (request == "auto" and packs_by_default(self.model_config))
        return can_pack and not self.settings.training.router_aux_loss_coef

    def _has_fused_attention(self) -> bool:
        has_kernel = self.layout.bf16 or not self.layout.on_gpu
        softcap = getattr(self.model_config.get_text_config(), "attn_logit_softcapping", None)
        return self._is_packed() and self.settings.sharder.fast_kernels and has_kernel and not softcap

    @cached_property
    def _workload(self) -> Workload:
        return self.workload_on(self.hardware.ranks)

    def workload_on(self, world_size: int) -> Workload:
        """A rank's share of the run's step, on `world_size` ranks."""
        algorithm = self.algorithm
        data = self.data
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
            packed=self._is_packed(),
            whole_groups=algorithm.whole_groups,
        )

    def _less_sampling(self) -> list[str]:
        work = self._workload
        changes = []
        rows = work.cache(self.plan.rows).rows if work.samples else self.plan.rows
        if rows > 1:
            changes.append(f"--max_sequences_in_flight {rows // 2} (it was {self.plan.rows})")
        if self.layout.is_split and self.settings.sharder.gather_for_generation and work.samples:
            changes.append("--gather_for_generation false")
        return changes

    def _smaller_microbatches(self) -> list[str]:
        work = self._workload
        changes = []
        tokens = min(self.plan.microbatch_tokens, work.prompts * work.group_tokens)
        least = math.ceil(work.unsplit_tokens / self.settings.sharder.sequence_parallel_size)
        if tokens > least:
            fewer = max(tokens // 2, least)
            changes.append(f"--max_tokens_per_microbatch {fewer} (it was {self.plan.microbatch_tokens})")
        if not self.plan.checkpointing:
            changes.append("--gradient_checkpointing true")
        return changes

    def _less_of_a_sequence(self) -> list[str]:
        """What helps when a micro-batch can be no smaller."""
        options = self.settings.sharder
        changes = []
        if self.hardware.on_gpu and not options.activation_offloading:
            changes.append("--activation_offloading true")
        size = options.sequence_parallel_size
        larger = [other for other in self._sequence_parallel_limits.sizes(self.hardware.ranks) if other > size]
        if larger:
            changes.append(f"--sequence_parallel_size {larger[0]} (it was {size})")
        return changes

    def _smaller_models(self) -> list[str]:
        options = self.settings.sharder
        on_gpu = self.hardware.on_gpu
        has_lora = options.lora is not None
        has_ref_model = self.settings.reference.ref_model is not None
        has_separate_reference = self.algorithm.needs_reference and (has_ref_model or not has_lora)
        changes = []
        if on_gpu and not self.room.engine_sleeps:
            changes.append("--vllm_enable_sleep_mode true")
        has_other_models = bool(frozen_models_of(self.algorithm.extra_models) or self.reward_configs)
        if on_gpu and (has_separate_reference or has_other_models) and not options.offload_frozen_models:
            changes.append("--offload_frozen_models true")
        if self.layout.is_split or options.has_8bit_moments:
            changes.append(f"more than {self.hardware.ranks} rank(s)")
        else:
            changes.append("--sharding fsdp2, on several ranks")
        if on_gpu and not options.cpu_offload and "cpu_offload" in self.layout.kind.supports:
            changes.append("--cpu_offload true")
        if not has_lora:
            changes.append("--use_peft true, which changes the result")
        elif not options.load_in_4bit:
            changes.append("--load_in_4bit true, which changes the result")
        return changes
