"""Searching for the cheapest flags with which a run fits its GPUs. None of them changes the result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from algos.setup.memory_lengths import LengthLimits
from algos.setup.memory_planner import GpuRoom, MemoryPlan, MemoryPlanner, Workload
from sharding import MemoryEstimate, UserError, choose_sharder

# From cheap to dear, by judgement and not by measurement. A run takes the first two by itself.
ORDER_OF_COST = (
    "smaller micro-batches",
    "gradient checkpointing",
    "vLLM's sleep mode",
    "sharding",
    "offloading frozen models",
    "offloading activations",
    "sequence parallelism",
    "sampling without gathering",
    "offloading the weights and the optimizer",
)
MOST_GPUS = 1024
# The search asks for each of these many sequences in flight in turn. With few, sampling costs more than any remedy.
LEAST_ROWS = (8, 4, 2, 1)
_SLEEP_MODE = "vllm_enable_sleep_mode"


@dataclass(frozen=True, kw_only=True)
class FittingFlags:
    """A way to fit.

    Attributes:
        flags: The values, by name, that differ from those given.
        plan: The sizes that go with them.
        planner: The run with these flags.
    """

    flags: dict[str, Any]
    plan: MemoryPlan
    planner: MemoryPlanner

    @property
    def estimate(self) -> MemoryEstimate:
        """A rank's memory."""
        return self.planner.estimate(self.plan)


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    flags: dict[str, Any]
    planner: MemoryPlanner
    room: GpuRoom

    def fits(self, rows: int = 1) -> bool:
        return any(self.room.holds(self.planner.estimate(plan)) for plan in self.planner.smallest_plans(rows))


@dataclass(frozen=True, kw_only=True)
class FlagSearch:
    """Tries the remedies in `ORDER_OF_COST`. It takes one only if no combination of the cheaper ones fits.

    Attributes:
        planner: The run, with the flags as they were given.
        room: What it may use of each GPU, likewise.
        sequence_parallel_sizes: The sizes that the run's models can take on a number of ranks, in ascending order.
    """

    planner: MemoryPlanner
    room: GpuRoom
    sequence_parallel_sizes: Callable[[int], list[int]]

    def cheapest(self) -> FittingFlags | None:
        """The cheapest flags that fit, if any do."""
        return self._first_that_fits(self._candidates)

    def on_more_gpus(self, workload_on: Callable[[int], Workload], unit: int = 1) -> FittingFlags | None:
        """The cheapest flags on the fewest GPUs that fit, among `unit` times the powers of two.

        `workload_on` gives a rank's share of the same step on a number of ranks.
        """
        layout = self.planner.layout
        ranks = unit << (layout.ranks // unit).bit_length()
        while ranks <= MOST_GPUS:
            planner = replace(self.planner, layout=replace(layout, ranks=ranks), workload=workload_on(ranks))
            found = replace(self, planner=planner).cheapest()
            if found:
                return found
            ranks *= 2
        return None

    def longest(self, limits: LengthLimits, step: int = 64) -> FittingFlags | None:
        """The cheapest flags for the longest sequences that fit, in multiples of `step` up to the workload's own."""
        found = None
        fitting_steps = limits.least_prompt_tokens // step
        failing_steps = self.planner.workload.longest // step + 1
        while failing_steps - fitting_steps > 1:
            steps = (fitting_steps + failing_steps) // 2
            shortened = limits.shortened(steps * step)
            candidates = [replace(item, planner=replace(item.planner, workload=shortened)) for item in self._candidates]
            if any(candidate.fits() for candidate in candidates):
                fitting_steps = steps
                found = candidates
            else:
                failing_steps = steps
        return self._first_that_fits(found) if found else None

    def _first_that_fits(self, candidates: list[_Candidate]) -> FittingFlags | None:
        fitting = [candidate for candidate in candidates if candidate.fits()]
        for rows, candidate in product(LEAST_ROWS, fitting):
            if candidate.fits(rows):
                planner = candidate.planner
                # Without checkpointing, offloading would copy some 30 times as much.
                must_checkpoint = planner.layout.options.activation_offloading or not planner.model.trained
                plan = planner.choose(candidate.room.update, None, must_checkpoint or None, None)
                return FittingFlags(flags=candidate.flags, plan=plan, planner=planner)
        return None

    @cached_property
    def _candidates(self) -> list[_Candidate]:
        """Every combination that a run would accept, from cheap to dear."""
        candidates = []
        for choices in product(*reversed(list(self._remedies()))):  # the dearest changes most slowly
            flags = {name: value for choice in reversed(choices) for name, value in choice.items()}
            try:
                candidates.append(self._candidate(flags))
            except UserError:
                continue
        return candidates

    def _remedies(self) -> Iterator[list[dict[str, Any]]]:
        """For each remedy that applies to this run, from cheap to dear: its choices, likewise."""
        planner = self.planner
        if self.room.engine_share:
            yield _off_then_on(_SLEEP_MODE)
        yield [{}, *self._full_sharding()]
        if planner.reference or planner.frozen or planner.reward_models:
            yield _off_then_on("offload_frozen_models")
        if planner.model.trained:
            yield _off_then_on("activation_offloading")
            yield [{"sequence_parallel_size": size} for size in self.sequence_parallel_sizes(planner.layout.ranks)]
        if planner.workload.samples:
            yield [{"gather_for_generation": True}, {"gather_for_generation": False}]
        yield _off_then_on("cpu_offload")

    def _full_sharding(self) -> Iterator[dict[str, Any]]:
        """The flags that shard everything over all ranks. A plug-in stays, as the run may have flags of its own."""
        layout = self.planner.layout
        options = layout.options
        flags: dict[str, Any] = {}
        if options.sharding in ("auto", "none", "ddp"):
            flags["sharding"] = "fsdp2"
        elif options.sharding in ("zero1", "zero2"):  # which may come with a DeepSpeed JSON
            flags["sharding"] = "zero3"
        if options.shard_group_size:
            flags["shard_group_size"] = layout.ranks
        if options.reshard_after_forward is False:
            flags["reshard_after_forward"] = True
        if flags:
            yield flags

    def _candidate(self, flags: Mapping[str, Any]) -> _Candidate:
        """Raises UserError if a run would refuse `flags`."""
        layout = self.planner.layout
        given = layout.options
        changes = {name: value for name, value in flags.items() if name != _SLEEP_MODE}
        changes = {name: value for name, value in changes.items() if value != getattr(given, name)}
        options = replace(given, **changes)
        _, kind = choose_sharder(options, layout.ranks)

        room = replace(self.room, engine_sleeps=flags.get(_SLEEP_MODE, self.room.engine_sleeps))
        if room != self.room:
            changes[_SLEEP_MODE] = room.engine_sleeps
        planner = replace(self.planner, layout=replace(layout, kind=kind, options=options))
        return _Candidate(flags=changes, planner=planner, room=room)


def _off_then_on(flag: str) -> list[dict[str, Any]]:
    return [{flag: False}, {flag: True}]
