"""Which process each reward function runs in."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rewards.builtin.reward_names import BUILT_IN
from rewards.options import DEFAULT_TIMEOUT
from rewards.runners.in_process import InProcessRunner, Source
from rewards.runners.loaded_function import LoadedFunction
from rewards.runners.retries import RetryingCaller
from rewards.runners.reward_signature import RewardSignature
from rewards.runners.runner_copies import Runner, RunnerCopies
from rewards.runners.worker_process import WorkerProcess


class FunctionPool:
    """The runners of a Scorer's reward functions: one in this process, and any number of worker processes.

    Args:
        workers: The number of worker processes that divide a batch, or None if the user did not say.
        timeout: The seconds that a call in a worker may take, or None if the user did not say.
        retry_seconds: How long to wait for a function that is down.
        concurrent_batches: The most batches whose calls overlap.
        stopping: Once this is set, a call stops waiting for its worker or for a retry.
    """

    def __init__(
        self,
        workers: int | None,
        timeout: float | None,
        retry_seconds: float,
        concurrent_batches: int,
        stopping: threading.Event,
    ) -> None:
        self._workers = workers
        self._timeout = timeout
        self._retry_seconds = retry_seconds
        self._concurrent_batches = concurrent_batches
        self._stopping = stopping
        self._copies: list[RunnerCopies] = []

    def load(self, sources: Mapping[int, Source]) -> dict[int, LoadedFunction]:
        """Start the runners and load each of `sources` where it is to run. The result has the keys of `sources`."""
        local = {key: source for key, source in sources.items() if not self._runs_in_worker(source)}
        remote = {key: source for key, source in sources.items() if key not in local}
        loaded = self._load_here(local)
        if self._concurrent_batches == 1:
            return loaded | self._load_in_workers(remote)
        # The built-in rewards are told apart first, which saves most runs a second import of the user's files.
        built_in = {key: source for key, source in remote.items() if source in (*BUILT_IN, *BUILT_IN.values())}
        others = {key: source for key, source in remote.items() if key not in built_in}
        return loaded | self._load_in_workers(built_in) | self._load_in_workers(others)

    def close(self) -> None:
        """End the runners."""
        for copies in self._copies:
            copies.close()

    def _runs_in_worker(self, source: Source) -> bool:
        if self._workers is not None:
            return self._workers > 0
        return bool(self._timeout) or isinstance(source, str)

    def _load_here(self, sources: Mapping[int, Source]) -> dict[int, LoadedFunction]:
        if not sources:
            return {}
        runner = InProcessRunner(list(sources.values()))
        # Each function takes turns only with its own calls, so that the main thread waits for no other one.
        return {
            key: self._loaded(runner.signatures[index], [self._keep(runner)], index)
            for index, key in enumerate(sources)
        }

    def _load_in_workers(self, sources: Mapping[int, Source]) -> dict[int, LoadedFunction]:
        """Where batches overlap, each kind of function has its own workers, so that it holds up or kills no other."""
        if not sources:
            return {}
        first = self._start_worker(sources)
        by_kind: dict[str, dict[int, Source]] = defaultdict(dict)
        for key, signature in zip(sources, first.signatures, strict=True):
            by_kind[_kind(signature)][key] = sources[key]
        if self._concurrent_batches > 1 and len(by_kind) > 1:
            first.close()
            return {key: loaded for part in by_kind.values() for key, loaded in self._load_in_workers(part).items()}

        limit = self._concurrent_batches if "plain" in by_kind else 1
        shards = [self._keep(first, limit)]
        shards += [self._keep(self._start_worker(sources), limit) for _ in range(1, self._workers or 1)]
        return {key: self._loaded(first.signatures[index], shards, index) for index, key in enumerate(sources)}

    def _start_worker(self, sources: Mapping[int, Source]) -> WorkerProcess:
        return WorkerProcess.start(list(sources.values()), self._timeout or DEFAULT_TIMEOUT, self._stopping)

    def _keep(self, runner: Runner, limit: int = 1) -> RunnerCopies:
        """Take note of `runner` at once, so that `close` ends it if the next one fails to start."""
        self._copies.append(RunnerCopies(runner, limit))
        return self._copies[-1]

    def _loaded(self, signature: RewardSignature, shards: Sequence[RunnerCopies], index: int) -> LoadedFunction:
        callers = [RetryingCaller(signature.name, self._retry_seconds, self._stopping) for _ in shards]
        return LoadedFunction(signature, shards, index, callers)


def _kind(signature: RewardSignature) -> str:
    if signature.has_state:
        return "stateful"
    if signature.is_built_in:
        return "built-in"
    return "async" if signature.is_async else "plain"
