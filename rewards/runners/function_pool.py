"""Which process each reward function runs in, and dividing a batch among several worker processes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

from rewards.inputs import RewardInput
from rewards.options import DEFAULT_TIMEOUT
from rewards.runners.in_process import CallOutcome, InProcessRunner, RewardSignature, Source
from rewards.runners.results import RewardResults
from rewards.runners.retries import RetryingCaller
from rewards.runners.worker_process import WorkerProcess
from sharding import UserError

Runner = InProcessRunner | WorkerProcess


@dataclass(frozen=True)
class LoadedFunction:
    """A reward function that is ready to be called.

    Attributes:
        signature: Its name and parameters.
        runners: The runners that each hold a copy of it: the in-process one, or all the workers.
        index: Its index among the functions of each of those runners.
        callers: What retries its calls, one for each of those runners.
    """

    signature: RewardSignature
    runners: Sequence[Runner]
    index: int
    callers: Sequence[RetryingCaller]

    @property
    def name(self) -> str:
        """The function's own name."""
        return self.signature.name

    @property
    def runs_in_worker(self) -> bool:
        """Whether it is called in other processes than this one."""
        return isinstance(self.runners[0], WorkerProcess)

    def require_environments_in_reach(self) -> None:
        """Raise `UserError` if it names `environments` as a parameter, and runs where those are not."""
        if self.runs_in_worker and "environments" in self.signature.named:
            _EnvironmentsOutOfReach(self.name).refuse()


@dataclass(frozen=True)
class _EnvironmentsOutOfReach:
    """What a worker gets as `environments`. A function with `**kwargs` is refused only if it reads them."""

    reward_name: str

    def refuse(self, *_: object) -> NoReturn:
        raise UserError(
            f"The reward {self.reward_name} reads `environments`, which exist only in the training process. "
            "Give --reward_workers 0, and no --reward_timeout."
        )

    __iter__ = __getitem__ = __len__ = refuse


class FunctionPool:
    """The runners of a Scorer's reward functions: one in this process, and any number of worker processes.

    Args:
        workers: The number of worker processes, or None if the user did not say.
        timeout: The seconds that a call in a worker may take, or None if the user did not say.
        retry_seconds: How long to wait for a function that is down.
        stopping: Once this is set, a call stops waiting for its worker or for a retry.
    """

    def __init__(
        self, workers: int | None, timeout: float | None, retry_seconds: float, stopping: threading.Event
    ) -> None:
        self._workers = workers
        self._timeout = timeout
        self._retry_seconds = retry_seconds
        self._stopping = stopping
        self._runners: list[Runner] = []
        self._threads = ThreadPoolExecutor(workers or 1)

    def load(self, sources: Mapping[int, Source]) -> dict[int, LoadedFunction]:
        """Start the runners and load each of `sources` where it is to run. The result has the keys of `sources`."""
        local = {key: source for key, source in sources.items() if not self._runs_in_worker(source)}
        remote = {key: source for key, source in sources.items() if self._runs_in_worker(source)}
        loaded = self._start_runners(local, InProcessRunner, count=1)
        return loaded | self._start_runners(remote, self._start_worker, count=self._workers or 1)

    def call(
        self,
        function: LoadedFunction,
        batch: Sequence[RewardInput],
        keywords_for: Callable[[Sequence[RewardInput]], dict[str, Any]],
        settings: dict[str, Any],
    ) -> RewardResults:
        """Score a batch with one function. Each of the function's runners takes an equal number of rows.

        Args:
            function: The function to call.
            batch: The rows to score.
            keywords_for: Makes the function's keyword arguments for some of those rows.
            settings: More keyword arguments, which the function gets only if it names them.
        """
        shard_count = len(function.runners)

        def score_shard(shard: int) -> RewardResults:
            def call_once(rows: Sequence[RewardInput]) -> CallOutcome:
                keywords = keywords_for(rows)
                if function.runs_in_worker and any(row.has_environments for row in rows):
                    keywords["environments"] = _EnvironmentsOutOfReach(function.name)
                return function.runners[shard].call(function.index, keywords, settings)

            start = shard * len(batch) // shard_count
            end = (shard + 1) * len(batch) // shard_count
            return function.callers[shard].score(call_once, batch[start:end])

        if shard_count == 1:
            return score_shard(0)
        return RewardResults.concatenate(list(self._threads.map(score_shard, range(shard_count))))

    def close(self) -> None:
        """End the workers, each of which gets a second to exit by itself."""
        for runner in self._runners:
            if isinstance(runner, WorkerProcess):
                runner.close(grace=1)
            else:
                runner.close()
        self._threads.shutdown(wait=False)

    def _runs_in_worker(self, source: Source) -> bool:
        if self._workers is not None:
            return self._workers > 0
        return bool(self._timeout) or isinstance(source, str)

    def _start_worker(self, sources: Sequence[Source]) -> WorkerProcess:
        return WorkerProcess(sources, self._timeout or DEFAULT_TIMEOUT, self._stopping)

    def _start_runners(
        self, sources: Mapping[int, Source], start: Callable[[Sequence[Source]], Runner], count: int
    ) -> dict[int, LoadedFunction]:
        """Start `count` runners that each hold all of `sources`."""
        if not sources:
            return {}
        runners = []
        for _ in range(count):
            runner = start(list(sources.values()))
            self._runners.append(runner)  # at once, so that `close` ends it if the next one fails to start
            runners.append(runner)
        loaded = {}
        for index, (key, signature) in enumerate(zip(sources, runners[0].signatures, strict=True)):
            callers = [RetryingCaller(signature.name, self._retry_seconds, self._stopping) for _ in runners]
            loaded[key] = LoadedFunction(signature, runners, index, callers)
        return loaded
