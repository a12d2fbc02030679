"""What `--check` prints about memory: a rank's, with the flags as given, and the cheapest flags that fit."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from algos.setup.memory_budget import MemoryBudget
from algos.setup.memory_lengths import LengthLimits
from algos.setup.memory_planner import USABLE_SHARE, as_flags
from algos.setup.memory_search import MOST_GPUS, ORDER_OF_COST, FittingFlags, FlagSearch
from algos.trainer.options import TrainingOptions
from sharding import MemoryEstimate, SharderOptions, UserError, choose_sharder

_USES = ("weights", "reference", "optimizer", "gradients", "activations", "sampling")
_FLAGS_OF_A_RECIPES_FSDP = ("shard_group_size", "reshard_after_forward", "cpu_offload")


def describe_memory(budget: MemoryBudget, given: TrainingOptions) -> Iterator[str]:
    """The estimate of a rank's memory. For GPUs, also whether it fits, and with which flags it would.

    `given` has the batch sizes as the user gave them.
    """
    estimate = budget.planner.estimate(budget.plan)
    yield _heading(budget)
    for use in _USES:
        if getattr(estimate, use):
            yield f"  {use:<12}{getattr(estimate, use) / 1e9:8.2f} GB"
    takes_turns = estimate.sampling and budget.algorithm.trains
    turns = ", as sampling takes turns with gradients and activations" if takes_turns else ""
    yield f"  {'peak':<12}{estimate.peak / 1e9:8.2f} GB{turns}"
    if estimate.host:
        yield f"  {'on the host':<12}{estimate.host / 1e9:8.2f} GB for each rank, offloaded"
    yield f"  That is with {budget.flags(budget.plan)}."
    if budget.reward_sizes and estimate.reference:
        yield f"  The figure for the reference includes the reward model(s) {', '.join(budget.reward_sizes)}."
    if budget.hardware.gpu_bytes is None:
        yield "  To plan for GPUs, add --num_gpus and --gpu_memory."
        return

    yield from _verdict(budget, estimate)
    if budget.engine.fits(budget.room) or budget.engine.share_for(budget.room) < USABLE_SHARE:
        yield from _Suggestions(budget, given).lines()
    if budget.hardware.is_described:
        yield "The packages, the Rollout's engine, any servers and the Sharder's own limits were not checked."
        yield "  So a plug-in Sharder may still refuse these flags. --check on the GPUs finds all that out."


def _verdict(budget: MemoryBudget, estimate: MemoryEstimate) -> Iterator[str]:
    room = budget.room
    engine = budget.engine
    if not engine.fits(room):
        yield (
            f"  It does not fit: the engine's {room.engine_share * room.gpu_bytes / 1e9:.1f} GB cannot hold its "
            f"{engine.weights / 1e9:.1f} GB of weights and {engine.cache / 1e9:.3g} GB of KV cache for one sequence "
            f"of {engine.context:,} tokens."
        )
        share = engine.share_for(room)
        larger_share = f"--vllm_gpu_memory_utilization {share}, " if share < USABLE_SHARE else ""
        yield f"  Give {larger_share}a higher --vllm_tensor_parallel_size, a shorter context or another --rollout."
    else:
        verdict = "fits" if room.holds(estimate) else "does not fit"
        beside = f", and sampling {room.sampling / 1e9:.1f} GB beside the engine" if room.engine_share else ""
        yield f"  It {verdict}: a run may use {room.update / 1e9:.1f} GB of each GPU{beside}."
    uncounted = [name for name in budget.reward_configs if name not in budget.reward_sizes]
    if uncounted:
        yield f"  No figure here counts {', '.join(uncounted)}, whose size is unknown. Take that off --gpu_memory."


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
            order = f"From cheap to dear: {', '.join(ORDER_OF_COST)}. These change the result only by rounding."
            yield from textwrap.wrap(order, 120, initial_indent="  ", subsequent_indent="  ")
            return
        yield "No flags fit this run on these GPUs without changing its result."
        yield from self._more_gpus(search)
        yield from self._shorter_sequences(search)
        yield from self._other_methods()

    def _more_gpus(self, search: FlagSearch) -> Iterator[str]:
        engine_ranks = self.budget.settings.rollout.vllm_tensor_parallel_size if search.room.engine_share else 1
        found = search.on_more_gpus(self.budget.workload_on, engine_ranks)
        if found:
            yield from self._offer(f"It fits on {found.planner.layout.ranks} such GPUs", found)
        else:
            yield f"Nor does it fit on {MOST_GPUS:,} such GPUs."

    def _shorter_sequences(self, search: FlagSearch) -> Iterator[str]:
        limits = LengthLimits(self.budget.algorithm, self.budget.data, search.planner.workload)
        found = search.longest(limits)
        if found is None:
            yield "Shorter sequences would not fit either."
            return
        work = found.planner.workload
        lengths = f"{work.longest:,} tokens"
        if work.prompt_tokens > 1 and work.prompt_tokens + work.completion_tokens == work.longest:
            lengths += f" (prompts of {work.prompt_tokens:,}, completions of {work.completion_tokens:,})"
        flags = limits.flags(work)
        yield from self._offer(f"Sequences of up to {lengths} fit", replace(found, flags=(flags or {}) | found.flags))
        if flags is None:
            yield f"  {type(self.budget.algorithm).__name__} has no flag for that length, so shorten them yourself."
        else:
            yield "  Longer ones are then cut or dropped, which changes the result."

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
        hardware = self.budget.hardware
        flags = self._flags_for_the_layout(found) | found.flags
        ranks = found.planner.layout.ranks
        if ranks != hardware.ranks:
            flags = {"num_gpus": ranks} | flags
        if ranks != hardware.ranks or "sequence_parallel_size" in flags:
            flags |= self._flags_for_the_same_step()
        flags |= self._flags_for_the_rollout()

        estimate = found.estimate
        on_host = f" and {estimate.host / 1e9:.1f} GB on the host" if estimate.host else ""
        yield f"{title}. A rank takes {estimate.peak / 1e9:.1f} GB{on_host} with:"
        yield "    " + f"{as_flags(flags)} {self.budget.flags(found.plan)}".lstrip()
        if flags.get("rollout") == "torch":
            yield "  The plan is for --rollout torch. vLLM draws other samples, and --rollout vllm plans for it."

    def _flags_for_the_layout(self, found: FittingFlags) -> dict[str, Any]:
        """A recipe is read anew for another Sharder or more ranks, so what the plan takes from it is repeated."""
        given = self.budget.layout
        layout = found.planner.layout
        options = layout.options
        given_sharding, _ = choose_sharder(given.options, given.ranks)
        sharding, _ = choose_sharder(options, layout.ranks)
        flags: dict[str, Any] = {}
        repeated: list[str] = []
        if sharding != given_sharding or "sharding" in found.flags:
            flags["sharding"] = sharding
            repeated += _FLAGS_OF_A_RECIPES_FSDP
        if (given.options.sharding, sharding) == ("ddp", "fsdp2"):  # which would take a recipe's `dp_replicate_size`
            flags["shard_group_size"] = layout.ranks
        if layout.ranks != given.ranks:
            repeated += ["shard_group_size", "sequence_parallel_size"]
        values = {name: getattr(options, name) for name in repeated}
        return flags | {name: value for name, value in values.items() if value != getattr(SharderOptions, name)}

    def _flags_for_the_rollout(self) -> dict[str, Any]:
        """`auto` goes by what is installed, so on the GPUs it might take another Rollout than the planned one."""
        budget = self.budget
        rollout = budget.settings.rollout.rollout
        flags: dict[str, Any] = {}
        if rollout == "auto" and budget.planner.workload.samples:
            flags["rollout"] = "torch"
        elif rollout in ("auto", "vllm") and budget.room.engine_share:
            flags["rollout"] = "vllm"
        if not budget.engine.fits(budget.room):
            flags["vllm_gpu_memory_utilization"] = budget.engine.share_for(budget.room)
        return flags

    def _flags_for_the_same_step(self) -> dict[str, Any]:
        """TRL's batch sizes count for each data-parallel rank, so the sizes that they came to take their place."""
        if not (self.given.per_device_train_batch_size or self.given.gradient_accumulation_steps):
            return {}
        settled = vars(self.budget.settings.training)
        return {name: value for name, value in settled.items() if value != getattr(self.given, name)}
