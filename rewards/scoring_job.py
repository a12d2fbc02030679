"""One rank's rows of a batch, from the first that is sampled until `Scorer.finish` takes their scores."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from rewards.inputs import RewardInput
from rewards.runners.function_calls import CallContext, FunctionCalls, score_in_order
from rewards.runners.group_calls import GroupCalls
from rewards.runners.loaded_function import LoadedFunction
from rewards.runners.results import RewardResults
from rewards.runners.reward_threads import current_gpu, in_thread, use_gpu
from sharding import UserError


class ScoringJob:
    """The scoring of this rank's rows of one batch. `Scorer.begin` makes it, and `Scorer.finish` ends it.

    One thread, which need not be the main one, calls `add` for each row and then `seal`. No method involves another
    rank, and none raises for a reward's fault: `Scorer.finish` does that.

    Args:
        functions: The Scorer's reward functions, by name.
        context: What all of their calls for this batch have in common.

    Attributes:
        ahead: Whether the batch is for a later step.
    """

    def __init__(self, functions: Mapping[str, LoadedFunction], context: CallContext) -> None:
        self.ahead = context.ahead
        self._gpu = current_gpu()
        self._calls = {name: FunctionCalls(function, context) for name, function in functions.items()}
        self._group_calls = {
            name: GroupCalls(self._calls[name], self._gpu)
            for name, function in functions.items()
            if function.signature.is_per_group and not function.why_it_waits
        }
        self._rows: dict[int, RewardInput] = {}
        self._started: set[str] = set(self._group_calls)  # the functions that do not wait for `finish`
        self._tasks: list[Future[None]] = []
        self._discarded: set[str] = set()
        self._is_sealed = False

    def add(self, index: int, reward_input: RewardInput, stored: dict[str, Any] | None = None) -> None:
        """Add a row, and start the per-group rewards on it. Rows may come in any order.

        Args:
            index: The row's index in the whole batch, over all ranks.
            reward_input: The row. It may have no completions.
            stored: What `stored` gave for this row, in any rank. Those rewards are not called on it again.
        """
        if self._is_sealed or index in self._rows:
            raise UserError(f"Row {index} is added twice, or to a sealed job. Add each row once, before `seal`.")
        self._rows[index] = reward_input
        if not reward_input.texts:
            return
        for name, calls in self._calls.items():
            if stored and name in stored["results"]:
                calls.restored[index] = RewardResults.from_json(stored["results"][name])
                continue
            calls.rows[index] = reward_input
            if name in self._group_calls:
                self._group_calls[name].add(index)

    def seal(self) -> None:
        """Declare that no more rows will come. In a job that is ahead, this starts the whole-batch rewards.

        If its rows are episodes, it then returns only when no reward needs their environments or tools any more.
        """
        if self._is_sealed:
            return
        self._is_sealed = True
        tasks = {name: self._start(calls.retry_the_rest) for name, calls in self._group_calls.items()}
        if not self.ahead:
            return

        is_live = any(row.episodes for row in self._rows.values())
        urgent = [name for name, calls in self._calls.items() if is_live and calls.function.may_use_environments]
        in_workers = []
        in_this_thread = []
        for name, calls in self._calls.items():
            function = calls.function
            if name in self._started or (function.why_it_waits and name not in urgent):
                continue
            self._started.add(name)
            if function.why_it_waits:
                in_this_thread.append(calls)
            elif function.signature.is_async:
                tasks[name] = self._start(_score_for_later, [calls])
            else:
                in_workers.append(calls)
        if in_workers:
            self._start(_score_for_later, in_workers)
        if in_this_thread:
            use_gpu(self._gpu)
            _score_for_later(in_this_thread)
        wait([tasks[name] for name in urgent if name in tasks])

    def wait(self) -> None:
        """Block until the background calls have ended."""
        for calls in self._group_calls.values():
            calls.wait()
        wait(self._tasks)

    def failures(self) -> dict[str, int]:
        """After `wait`, the number of this rank's completions for which each reward has failed, by its name."""
        return {
            name: sum(len(results.failures) for results in calls.results.values())
            for name, calls in self._calls.items()
        }

    def stored(self, failed_rewards: Collection[str] | None = None) -> dict[int, dict[str, Any]] | None:
        """After `wait`, what a checkpoint should keep for each row's index, as plain JSON, to give to `add` later.

        That leaves out a reward that runs in `Scorer.finish`, and one that was stopped, was down or raised `UserError`.
        It is None if such a reward may need the episodes' environments or tools, whose state is gone after a resume.
        The batch then has to be sampled again.

        Args:
            failed_rewards: Further rewards to leave out. By default those that have failed for most of this job's
                completions. On several ranks, add up their `failures`, and name those.
        """
        if failed_rewards is None:
            completions = sum(len(row.texts) for row in self._rows.values())
            failed_rewards = [name for name, count in self.failures().items() if count > completions // 2]
        kept = {name: self._worth_keeping(name, name in failed_rewards) for name in self._calls}
        episode_rows = {index for index, row in self._rows.items() if row.episodes}
        for name, calls in self._calls.items():
            if calls.function.may_use_environments and not episode_rows <= kept[name].keys():
                return None
        return {
            index: {"results": {name: results[index].to_json() for name, results in kept.items() if index in results}}
            for index in sorted(self._rows)
        }

    # The next three are for the Scorer.

    def _rows_in_order(self) -> dict[int, RewardInput]:
        return {index: self._rows[index] for index in sorted(self._rows)}

    def _complete(self) -> dict[str, dict[int, RewardResults]]:
        """Raise any error of a background call, run the other functions, and return each one's results by row."""
        self.wait()
        for calls in self._calls.values():
            if calls.error:
                raise calls.error
        for task in self._tasks:
            task.result()
        score_in_order([calls for name, calls in self._calls.items() if name not in self._started])
        return {name: calls.restored | calls.results for name, calls in self._calls.items()}

    def _discard(self, name: str) -> None:
        self._discarded.add(name)

    def _start(self, work: Callable[..., None], *arguments: Any) -> Future[None]:
        self._tasks.append(in_thread(work, *arguments, gpu=self._gpu))
        return self._tasks[-1]

    def _worth_keeping(self, name: str, has_failed: bool) -> dict[int, RewardResults]:
        calls = self._calls[name]
        if name in self._discarded:
            return {}
        is_sound = not (has_failed or calls.error or calls.unscored or calls.is_down)
        # What ran in `finish` has changed a state or drawn random numbers, and a resume has to repeat that.
        return calls.restored | calls.results if name in self._started and is_sound else calls.restored


def _score_for_later(functions: Sequence[FunctionCalls]) -> None:
    """Score before `finish`, and keep any error for it."""
    try:
        score_in_order(functions, early=True)
    except Exception as error:
        for calls in functions:
            if calls.unscored:
                calls.error = error
