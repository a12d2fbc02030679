"""One function's calls on one rank's rows of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from rewards.inputs import InputFormat, RewardInput, TrainingProgress, trl_keywords
from rewards.runners.in_process import CallOutcome, InProcessRunner
from rewards.runners.loaded_function import LoadedFunction
from rewards.runners.results import RewardResults
from rewards.runners.retries import RetryingCaller
from rewards.runners.reward_threads import in_thread
from rewards.runners.runner_copies import Runner, RunnerCopies

RunnerSource = Callable[[], AbstractContextManager[Runner]]  # it lends a runner for one call


@dataclass(frozen=True)
class CallContext:
    """What all calls for one batch have in common.

    Attributes:
        progress: What to pass as `trainer_state`.
        columns: The columns to pass even for rows that lack them.
        input_format: The form of `prompts` and `completions`.
        settings: More keyword arguments, which a function gets only if it names them.
        ahead: Whether the batch is for a later step.
        rows_per_call: The most rows that this rank scores at a time, or None for all.
    """

    progress: TrainingProgress
    columns: frozenset[str]
    input_format: InputFormat
    settings: dict[str, Any]
    ahead: bool
    rows_per_call: int | None


class FunctionCalls:
    """Calls `function` on rows of the batch that `context` describes, and keeps the results.

    Attributes:
        rows: The rows to call it on, by their index in the batch.
        results: The results for those that are scored, by the same index.
        restored: The results for further rows, which come from a checkpoint.
        error: What a background call has raised.
        is_down: Whether the function was given up, because it had stopped working for any input.
    """

    def __init__(self, function: LoadedFunction, context: CallContext) -> None:
        self.function = function
        self.context = context
        self.rows: dict[int, RewardInput] = {}
        self.results: dict[int, RewardResults] = {}
        self.restored: dict[int, RewardResults] = {}
        self.error: BaseException | None = None
        self.is_down = False

    @property
    def unscored(self) -> list[int]:
        """The indices of the rows without results, in order."""
        return sorted(self.rows.keys() - self.results.keys())

    def runner_for(self, shard: int, leased: Mapping[RunnerCopies, Runner] | None = None) -> RunnerSource:
        """Where this `shard`'s calls go: an async function's to one loop, and others to a runner that is `leased`.

        By default, one is leased for each call.
        """
        copies = self.function.shards[shard]
        if self.function.signature.is_async:
            return lambda: nullcontext(copies.first)
        return copies.leased if leased is None else lambda: nullcontext(leased[copies])

    def attempt(
        self, caller: RetryingCaller, runner: RunnerSource, indices: Sequence[int], *, early: bool, repeats: bool = True
    ) -> CallOutcome:
        """Make the first call on the rows at `indices`, and keep the results if it works.

        Args:
            caller: What remembers a row that works, for later retries.
            runner: Where to call.
            indices: The rows.
            early: Whether this is before `Scorer.finish`, so that training may go on meanwhile.
            repeats: As for `WorkerProcess.call`.
        """
        rows = [self.rows[index] for index in indices]
        stops = not (early and self._is_last_chance(rows))
        outcome = caller.attempt(partial(self._call, runner, early, repeats), rows, stops=stops)
        if not outcome.failure:
            results = RewardResults()
            results.add(outcome, rows[0].where)
            self.results.update(zip(indices, results.split([len(row.texts) for row in rows]), strict=True))
        return outcome

    def retry(
        self, caller: RetryingCaller, runner: RunnerSource, indices: Sequence[int], failed: CallOutcome, *, early: bool
    ) -> None:
        """Score the rows at `indices` one by one, after a `failed` call. The other arguments are those of `attempt`."""
        rows = [self.rows[index] for index in indices]
        # The call on a whole batch of one row was that row's. A group's may have failed through another's fault.
        each_row = len(rows) > 1 or self.function.signature.is_per_group
        by_row = caller.retry(partial(self._call, runner, early, True), rows, failed, each_row=each_row)
        self.results.update(zip(indices, by_row, strict=True))
        if by_row[0].outage:
            self.is_down = True

    def in_shards(self, indices: Sequence[int], work: Callable[[int, Sequence[int]], None]) -> None:
        """Divide `indices` equally among the workers, and call `work(shard, its indices)` for all at once."""
        count = len(self.function.shards)
        parts = [indices[shard * len(indices) // count : (shard + 1) * len(indices) // count] for shard in range(count)]
        if count == 1 and indices:
            work(0, indices)
            return
        tasks = [in_thread(work, shard, part) for shard, part in enumerate(parts) if part]
        wait(tasks)
        for task in tasks:
            task.result()

    def score(self, indices: Sequence[int], leased: Mapping[RunnerCopies, Runner], early: bool) -> None:
        """Score the rows at `indices`, with a plain function in its `leased` runners. `early` is as for `attempt`."""
        signature = self.function.signature

        def score_shard(shard: int, own: Sequence[int]) -> None:
            runner = self.runner_for(shard, leased)
            caller = self.function.callers[shard]
            rows_per_call = 1 if signature.is_per_group and not signature.is_built_in else len(own)
            for start in range(0, len(own), rows_per_call):
                outcome = self.attempt(caller, runner, own[start : start + rows_per_call], early=early)
                if outcome.failure:
                    self.retry(caller, runner, own[start:], outcome, early=early)
                    return

        self.in_shards(indices, score_shard)

    def _is_last_chance(self, rows: Sequence[RewardInput]) -> bool:
        """A run that is stopping saves a batch that is ahead, but not the state of its environments and tools."""
        return self.context.ahead and self.function.may_use_environments and any(row.episodes for row in rows)

    def _call(self, runner: RunnerSource, early: bool, repeats: bool, rows: Sequence[RewardInput]) -> CallOutcome:
        function = self.function
        context = self.context
        # In an episode's text, a built-in reward could not tell the policy's answer from a tool's.
        needs_roles = function.signature.is_built_in and any(row.episodes for row in rows)
        input_format = "messages" if needs_roles else context.input_format
        keywords = trl_keywords(rows, context.columns, context.progress, input_format, function.signature.takes_ids)
        stand_in = function.stand_in_for_environments(context.ahead)
        if stand_in is not None and any(row.has_environments for row in rows):
            keywords["environments"] = stand_in
        with runner() as lent:
            if isinstance(lent, InProcessRunner):
                stopping = function.callers[0].stopping if early and not self._is_last_chance(rows) else None
                return lent.call(function.index, keywords, context.settings, beside_training=early, stopping=stopping)
            return lent.call(function.index, keywords, context.settings, repeats=repeats)


def score_in_order(functions: Sequence[FunctionCalls], early: bool = False) -> None:
    """Call each of `functions` in turn on all of its rows, until one is down. `early` is as for `attempt`.

    Plain functions keep their workers throughout, because one may leave something there for the next.
    """
    functions = [calls for calls in functions if calls.unscored]
    with ExitStack() as leases:
        leased: dict[RunnerCopies, Runner] = {}
        for calls in functions:
            for copies in calls.function.shards:
                if copies not in leased and not calls.function.signature.is_async:
                    leased[copies] = leases.enter_context(copies.leased())
        for turn in _turns(functions):
            for calls in functions:
                calls.score([index for index in turn if index in calls.rows], leased, early)
            if any(calls.is_down for calls in functions):
                return


def _turns(functions: Sequence[FunctionCalls]) -> Iterator[list[int]]:
    """The indices of the rows that are scored at a time."""
    if not functions:
        return
    indices = sorted({index for calls in functions for index in calls.rows})
    size = functions[0].context.rows_per_call or len(indices)
    for start in range(0, len(indices), size):
        yield indices[start : start + size]
