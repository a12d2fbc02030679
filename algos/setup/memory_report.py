"""What `--check` prints about memory: a rank's, with the flags as given, and the cheapest flags that fit."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from algos.setup.memory_budget import MemoryBudget
from algos.setup.memory_planner import as_flags
from algos.setup.memory_search import MOST_GPUS, ORDER_OF_COST, FittingFlags, FlagSearch
from algos.trainer.options import TrainingOptions
from sharding import UserError, choose_sharder

_USES = ("weights", "reference", "optimizer", "gradients", "activations", "sampling")


def describe_memory(budget: MemoryBudget, given: TrainingOptions) -> Iterator[str]:
    """The estimate of a rank's memory. For GPUs, also whether it fits, and with which flags it would.

    `given` has the batch sizes as the user gave them.
    """
    estimate = budget.planner.estimate(budget.plan)
    yield _heading(budget)
    for use in _USES:
        if getattr(estimate, use):
            yield f"  {use:<12}{getattr(estimate, use) / 1e9:8.2f} GB"
    turns = ", as sampling takes turns with gradients and activations" if estimate.sampling else ""
    yield f"  {'peak':<12}{estimate.peak / 1e9:8.2f} GB{turns}"
    if estimate.host:
        yield f"  {'on the host':<12}{estimate.host / 1e9:8.2f} GB for each rank, offloaded"
    yield f"  That is with {budget.flags(budget.plan)}."
    if budget.hardware.gpu_bytes is None:
        yield "  To plan for GPUs, add --num_gpus and --gpu_memory."
        return

    engine_fault = _why_the_engine_cannot_start(budget)
    if engine_fault:
        yield f"  It does not fit: {engine_fault}"
    else:
        room = budget.room
        verdict = "fits" if room.holds(estimate) else "does not fit"
        beside = f", and sampling {room.sampling / 1e9:.1f} GB beside the engine" if room.engine_share else ""
        yield f"  It {verdict}: a run may use {room.update / 1e9:.1f} GB of each GPU{beside}."
        yield from _Suggestions(budget, given).lines()
    if budget.hardware.is_described:
        yield "The packages, the Rollout's engine and any servers were not checked. --check on the GPUs does that."


def _heading(budget: MemoryBudget) -> str:
    hardware = budget.hardware
    layout = budget.layout
    sharding, _ = choose_sharder(layout.options, layout.ranks)
    devices = f"GPU(s) of {hardware.gpu_bytes / 1e9:.3g} GB" if hardware.gpu_bytes else "rank(s)"
    dtype = "bf16" if layout.bf16 else "float32"
    return (
        f"Memory, calculated for each of {hardware.ranks} {devices}, in {dtype} with --sharding {sharding} and "
        f"sequences of up to {budget.planner.workload.longest:,} tokens:"
    )


def _why_the_engine_cannot_start(budget: MemoryBudget) -> str | None:
    """An engine on the training GPUs has its own copy of the weights, which no flag of the search makes smaller."""
    room = budget.room
    engine_bytes = room.engine_share * room.gpu_bytes
    weight_bytes = budget.layout.compute_bytes * budget.planner.model.weights
    weight_bytes //= budget.settings.rollout.vllm_tensor_parallel_size
    if not 0 < engine_bytes < weight_bytes:
        return None
    return (
        f"the engine's {engine_bytes / 1e9:.1f} GB cannot hold its {weight_bytes / 1e9:.1f} GB of weights. Raise "
        "--vllm_gpu_memory_utilization or --vllm_tensor_parallel_size, or use a server or --rollout torch."
    )


@dataclass(frozen=True)
class _Suggestions:
    """The lines that offer flags for `budget`. `given` has the batch sizes as the user gave them."""

    budget: MemoryBudget
    given: TrainingOptions

    def lines(self) -> Iterator[str]:
        search = self.budget.search()
        cheapest = search.cheapest()
        if cheapest:
            yield from self._offer("The cheapest flags that fit", cheapest)
            order = f"From cheap to dear: {', '.join(ORDER_OF_COST)}. They change the result only by rounding."
            yield from textwrap.wrap(order, 120, initial_indent="  ", subsequent_indent="  ")
            return
        yield "No flags fit this run on these GPUs without changing its result."
        yield from self._more_gpus(search)
        yield from self._shorter_sequences(search)
        yield from self._other_methods()

    def _more_gpus(self, search: FlagSearch) -> Iterator[str]:
        found = search.on_more_gpus()
        if found:
            yield from self._offer(f"It fits on {found.planner.layout.ranks} such GPUs", found)
        else:
            yield f"Nor does it fit on {MOST_GPUS:,} such GPUs."

    def _shorter_sequences(self, search: FlagSearch) -> Iterator[str]:
        found = search.longest()
        if found is None:
            yield "Shorter sequences would not fit either."
            return
        work = found.planner.workload
        lengths = f"{work.longest:,} tokens"
        if work.prompt_tokens > 1 and work.prompt_tokens + work.completion_tokens == work.longest:
            lengths += f" (prompts of {work.prompt_tokens:,}, completions of {work.completion_tokens:,})"
        yield from self._offer(f"Sequences of up to {lengths} fit", found)

    def _other_methods(self) -> Iterator[str]:
        for name, flags in self.budget.other_methods():
            try:
                found = self.budget.with_flags(flags).search().cheapest()
            except UserError:  # such as a model in which peft finds no layer to adapt
                continue
            if found:
                yield from self._offer(
                    f"{name} fits, but changes the result", replace(found, flags=flags | found.flags)
                )
                return

    def _offer(self, title: str, found: FittingFlags) -> Iterator[str]:
        """A title with the memory, and then a line to put after the flags that were given."""
        settings = self.budget.settings
        flags = dict(found.flags)
        ranks = found.planner.layout.ranks
        if settings.memory.num_gpus not in (None, ranks):
            flags = {"num_gpus": ranks} | flags
        if ranks != self.budget.hardware.ranks or "sequence_parallel_size" in flags:
            flags |= self._flags_for_the_same_step()
        if found.planner.workload.samples and settings.rollout.rollout == "auto":
            flags["rollout"] = "torch"  # where vLLM is installed, a run would take that, which needs other memory

        estimate = found.estimate
        on_host = f" and {estimate.host / 1e9:.1f} GB on the host" if estimate.host else ""
        yield f"{title}. A rank takes {estimate.peak / 1e9:.1f} GB{on_host} with:"
        yield f"    {as_flags(flags)} {self.budget.flags(found.plan)}"

    def _flags_for_the_same_step(self) -> dict[str, Any]:
        """TRL's batch sizes count for each data-parallel rank, so the sizes that they came to take their place."""
        if not (self.given.per_device_train_batch_size or self.given.gradient_accumulation_steps):
            return {}
        settled = vars(self.budget.settings.training)
        return {name: value for name, value in settled.items() if value != getattr(self.given, name)}
