"""Fitting a run into memory: its plan, and what to change when memory runs out all the same."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from algos.base.algorithm import Algorithm
from algos.config.settings import Settings
from algos.loop import plan as planning
from algos.loop.data import Data
from algos.loop.plan import MemoryPlan, Planner, Workload
from rollout import Rollout
from rollout.logprobs.choice import PACKED_MODEL_TYPES
from rollout.vllm.colocated import Colocated
from sharding import RunError, Sharder, UserError
from sharding.errors import first_line
from sharding.models.estimate import Layout, ModelSize
from sharding.models.loading import adapter_of, load_config

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True)
class Memory:
    """One run's memory plan. No weights are read for it."""

    algorithm: Algorithm
    settings: Settings
    data: Data
    sharder: Sharder
    config: Any  # the policy's
    rollout: type[Rollout]

    @cached_property
    def planner(self) -> Planner:
        settings = self.settings
        model = ModelSize.of(self.config, adapter_of(settings.model_name_or_path) or self.sharder.options.lora)
        reference = None
        if self.algorithm.needs_reference and settings.ref_model is not None:
            reference = ModelSize.of(load_config(settings.ref_model, "--ref_model"))
        elif self.algorithm.needs_reference and not model.has_adapter:
            reference = model
        return Planner(model, reference, Layout.of(self.sharder), self._workload)

    @cached_property
    def plan(self) -> MemoryPlan:
        settings = self.settings
        tokens = settings.max_tokens_per_microbatch
        checkpointing = settings.gradient_checkpointing
        rows = settings.max_sequences_in_flight
        card = planning.device_memory(self.sharder.ranks)
        if card is None:
            return planning.default_plan(tokens, checkpointing, rows)
        try:
            planner = self.planner
        except UserError as error:  # such as a model object of the user's own class. Loading finds any real fault
            plan = planning.default_plan(tokens, checkpointing is not False, rows)
            log.warning("The run takes %s, as it has no memory estimate. %s", self.flags(plan), first_line(error))
            return plan
        budget = planning.USABLE_SHARE * card
        if self._shares_the_card:
            budget -= settings.vllm_gpu_memory_utilization * card
        plan = planner.choose(budget, tokens, checkpointing, rows)
        peak = planner.estimate(plan).peak
        log.info("Memory: about %.0f of %.0f GB, with %s.", peak / 1e9, card / 1e9, self.flags(plan))
        if peak > budget:
            log.warning("The run may not fit. These take less: %s.", "; ".join(self._smaller_models()))
        return plan

    def flags(self, plan: MemoryPlan) -> str:
        """The flags that would give this plan."""
        flags = f"--max_tokens_per_microbatch {plan.microbatch_tokens}"
        flags += f" --gradient_checkpointing {str(plan.checkpointing).lower()}"
        if self.algorithm.max_completion_length:
            flags += f" --max_sequences_in_flight {plan.rows}"
        return flags

    def advice(self) -> str:
        """For the phase in which memory has just run out, the most promising change first."""
        phase = self.sharder.ranks.clock.current
        if phase == "sampling":
            changes = [*self._less_sampling(), *self._smaller_models()]
        elif phase in ("forward_backward", "reference", "rewards"):
            changes = [*self._smaller_microbatches(), *self._smaller_models()]
        else:
            changes = [*self._smaller_models(), *self._smaller_microbatches()]
        changes.append("shorter texts or a smaller model")
        where = f"It ran out in the {phase} phase. " if phase else ""
        return f"{where}Try these, in this order:" + "".join(f"\n  {change}" for change in changes)

    @property
    def _shares_the_card(self) -> bool:
        """Whether vLLM keeps its part of the card during the update."""
        return issubclass(self.rollout, Colocated) and not self.settings.vllm_enable_sleep_mode

    def _has_fused_attention(self) -> bool:
        text = self.config.get_text_config()
        is_packed = self.config.model_type in PACKED_MODEL_TYPES and self.settings.logprob_path != "plain"
        has_kernel = self.settings.fast_kernels and (self.sharder.bf16 or self.sharder.ranks.device.type == "cpu")
        return is_packed and has_kernel and not getattr(text, "attn_logit_softcapping", None)

    @cached_property
    def _workload(self) -> Workload:
        algorithm = self.algorithm
        prompt_tokens = self.data.longest_prompt
        longest_answer = max(
            length - prompt
            for intake in self.data.intakes
            for length, prompt in zip(intake.lengths, intake.prompt_lengths, strict=True)
        )
        ranks = self.sharder.ranks.size
        samples = algorithm.num_generations
        if getattr(algorithm, "needs_greedy", False):
            samples += 1
        return Workload(
            prompts=math.ceil((self.settings.prompts_per_step or 1) / ranks),
            group_size=max(samples, len(self.data.train[0].completions)),
            prompt_tokens=prompt_tokens,
            completion_tokens=max(min(algorithm.max_completion_length, self.data.longest), longest_answer),
            longest=self.data.longest,
            samples=algorithm.max_completion_length > 0 and not self.rollout.foreign,
            eval_prompts=math.ceil(len(self.data.held_out) / ranks),
            eval_group_size=getattr(algorithm, "num_generations_eval", None) or algorithm.num_generations,
            fused_attention=self._has_fused_attention(),
        )

    def _less_sampling(self) -> Iterator[str]:
        work = self._workload
        rows = work.cache(self.plan.rows).rows if work.samples else self.plan.rows
        if rows > 1:
            yield f"--max_sequences_in_flight {rows // 2} (it was {self.plan.rows})"
        if "weights" in self.sharder.splits and self.settings.gather_for_generation and work.samples:
            yield "--gather_for_generation false"

    def _smaller_microbatches(self) -> Iterator[str]:
        work = self._workload
        tokens = min(self.plan.microbatch_tokens, work.prompts * work.group_tokens)
        if tokens > work.longest:  # a sequence is never cut
            yield f"--max_tokens_per_microbatch {max(tokens // 2, work.longest)} (it was {self.plan.microbatch_tokens})"
        if not self.plan.checkpointing:
            yield "--gradient_checkpointing true"

    def _smaller_models(self) -> Iterator[str]:
        settings = self.settings
        on_gpu = self.sharder.ranks.device.type == "cuda"
        has_lora = self.sharder.options.lora is not None
        has_reference = self.algorithm.needs_reference and (settings.ref_model is not None or not has_lora)
        if on_gpu and self._shares_the_card:
            yield "--vllm_enable_sleep_mode true"
        if on_gpu and has_reference and not settings.offload_frozen_models:
            yield "--offload_frozen_models true"
        if "weights" in self.sharder.splits or settings.load_in_4bit:
            yield f"more than {self.sharder.ranks.size} rank(s)"
        else:
            yield "--sharding fsdp2, on several ranks"
        if on_gpu and not settings.cpu_offload and "cpu_offload" in self.sharder.supports:
            yield "--cpu_offload true"
        if not has_lora:
            yield "--use_peft true, which changes the result"
        elif not settings.load_in_4bit:
            yield "--load_in_4bit true, which changes the result"


@contextmanager
def memory_advice(advice: Callable[[], str]) -> Iterator[None]:
    """Turn an allocator's error into one that says which flag to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        explained = RunError(f"Out of memory: {first_line(error)[:200]}\n{advice()}")
        vars(explained).update(vars(error))  # where to resume from
        raise explained from error
