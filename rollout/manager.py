"""A Rollout on all ranks: who samples what, when it gets new weights, and sampling ahead."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rollout.engines.registry import ROLLOUTS, find_rollout
from rollout.groups import Completion
from rollout.interface import Request, Rollout, Sampling, Setup
from rollout.options import RolloutOptions
from rollout.text.chat_setup import end_tokens
from rollout.text.stop_strings import StopStrings
from rollout.turns import TurnQueue
from sharding import UserError

if TYPE_CHECKING:
    from sharding import Sharder

log = logging.getLogger("policy_zoo")

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class PrefetchedBatch:
    """A batch that is sampled in the background, before it is asked for.

    Attributes:
        requests: What is being sampled.
        sampling: The sampling settings.
        results: Each request's completions. It is empty in all ranks but rank 0.
    """

    requests: list[Request]
    sampling: Sampling
    results: Future[list[list[Completion]]]

    @classmethod
    def done(cls, requests: list[Request], sampling: Sampling, results: list[list[Completion]]) -> PrefetchedBatch:
        """A batch whose `results` for `requests` and `sampling` are known already, as when a checkpoint holds them."""
        batch = cls(requests, sampling, Future())
        batch.results.set_result(results)
        return batch


class RolloutManager:
    """Runs a Rollout on all ranks, and keeps its weights in sync with the policy's. `make_rollout` builds one.

    Every rank makes the same calls with the same arguments, and gets all of the results.

    Args:
        rollout_class: The Rollout. It is started on first use, so an algorithm that never samples starts none.
        setup: What it is made from.

    Attributes:
        prefetched: The batch that `prefetch` has started, until `generate` takes it.
    """

    def __init__(self, rollout_class: type[Rollout], setup: Setup) -> None:
        self.prefetched: PrefetchedBatch | None = None
        self._rollout_class = rollout_class
        self._setup = setup
        self._ranks = setup.sharder.ranks
        self._started: Rollout | None = None
        self._needs_sync = True
        self._background = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """The completions for each of `requests`, drawn as `sampling` says.

        They come from the policy's present weights, unless `prefetch` was given just these arguments.
        """
        batch = self.prefetched
        if batch and batch.requests == list(requests) and batch.sampling == sampling:
            return self._take_prefetched(batch)
        costs = [request.cost for request in requests]
        return self._on_own_share(requests, costs, lambda own: self._sample(own, sampling))

    def generate_episodes(
        self,
        costs: Sequence[float],
        play: Callable[[Sequence[int], Callable[[TurnQueue], None]], list[Result]],
        sampling: Sampling,
    ) -> list[Result]:
        """Split rows of multi-turn episodes over the ranks, and return each row's result. `EpisodeRunner` calls it.

        Args:
            costs: Each row's most tokens.
            play: It gets the indices of this rank's rows, and a function that samples the turns of a queue. It returns
                a picklable result for each of those rows.
            sampling: The sampling settings.
        """

        def serve(turns: TurnQueue) -> None:
            self._rollout.generate_turns(turns, sampling)

        return self._on_own_share(range(len(costs)), costs, lambda own: play(own, serve))

    def stop_at(self, stop_strings: StopStrings | None) -> None:
        """From now on, end completions at these `stop_strings`, in place of those of the Setup."""
        self._setup = replace(self._setup, stop_strings=stop_strings)
        if self._started is not None:
            self._started.setup = self._setup

    def end_at_stop_string(self, completion: Completion) -> None:
        """Cut a sampled `completion` after its first stop string. So they mean the same for every Rollout."""
        stop_strings = self._setup.stop_strings
        length = stop_strings.length(completion.ids) if stop_strings else None
        if length is None:
            return
        completion.ids = completion.ids[:length]
        completion.mask = completion.mask[:length]
        completion.sampling_logps = completion.sampling_logps[:length]
        completion.finished = math.isfinite(sum(completion.sampling_logps))

    def has_end_token(self, completion: Completion) -> bool:
        """Whether a sampled `completion` ends with an end token, and not at a stop string or a length limit."""
        if completion.finished and self._setup.stop_strings:
            return completion.ids[-1] in self._setup.end_tokens
        return completion.finished

    def without_end_token(self, completion: Completion) -> list[int]:
        """The ids that make up the text of a sampled `completion`."""
        return completion.ids[:-1] if self.has_end_token(completion) else completion.ids

    def weights_changed(self) -> None:
        """Call this after each optimizer step. The Rollout then gets the new weights before it samples again."""
        self._needs_sync = True

    def prefetch(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on `requests` with `sampling` in the background, for a later `generate`. It needs a remote Rollout."""
        if not self._rollout_class.remote:
            raise UserError(f"{self._rollout_class.__name__} cannot sample in the background. Use a server.")
        if self.prefetched:
            log.warning("The algorithm did not ask for the batch that --max_staleness had sampled ahead.")
        self._sync()

        def generate() -> list[list[Completion]]:
            return self._sample(requests, sampling) if self._ranks.rank == 0 else []

        self.prefetched = PrefetchedBatch(list(requests), sampling, self._background.submit(generate))

    def sleep(self) -> None:
        """Let the Rollout give its memory back until the next `generate`. Call this before an update."""
        if self._started is not None and self._started.sleep():
            self._needs_sync = True

    def close(self) -> None:
        """Stop the Rollout. Leaving a `with` block does this."""
        self._background.shutdown(wait=False)
        if self._started is not None:
            self._started.close()

    @property
    def _rollout(self) -> Rollout:
        if self._started is None:
            self._started = self._rollout_class(self._setup)
        return self._started

    def _on_own_share(
        self, items: Sequence[Item], costs: Sequence[float], work: Callable[[Sequence[Item]], list[Result]]
    ) -> list[Result]:
        """Call `work` on this rank's share of `items`, with the present weights. A remote Rollout has one share."""
        self._sync()
        if self._rollout_class.remote:
            results = self._ranks.on_first(lambda: work(items))
            self._ranks.signals.check()
            return results
        own_results = work(self._ranks.share(items, costs))
        self._ranks.signals.check()  # after a signal the results may be unfinished
        return list(chain.from_iterable(self._ranks.gather(own_results)))

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        results = self._rollout.generate(requests, sampling)
        for completion in chain.from_iterable(results):
            self.end_at_stop_string(completion)
        return results

    def _take_prefetched(self, batch: PrefetchedBatch) -> list[list[Completion]]:
        results = copy.deepcopy(self._ranks.on_first(batch.results.result))  # a checkpoint may still need the originals
        self.prefetched = None
        for completion in chain.from_iterable(results):
            completion.sampled_ahead = True
        return results

    def _sync(self) -> None:
        if not self._needs_sync:
            return
        if self.prefetched:  # its samples must all come from one set of weights
            self._ranks.on_first(self.prefetched.results.result)
        with self._ranks.clock.phase("sync"):
            self._rollout.sync()
        self._needs_sync = False


def make_rollout(
    sharder: Sharder,
    tokenizer: Any,
    max_length: int,
    *,
    options: RolloutOptions | None = None,
    sampling: Sampling | None = None,
    output_dir: str | Path = ".",
    stop_strings: Sequence[str] = (),
) -> RolloutManager:
    """Build a Rollout that samples from a Sharder's policy.

    Args:
        sharder: It has to have loaded its policy.
        tokenizer: The policy's. With the model's generation config, it says which tokens end a completion.
        max_length: The most tokens in a prompt and its completion together.
        options: Which engine to use, and its settings. By default `RolloutOptions()`.
        sampling: The settings that `generate` will usually get, for which vLLM is set up. By default `Sampling()`.
        output_dir: A folder through which weights can go to a server.
        stop_strings: Texts that end a completion, which keeps the token that completes one.
    """
    if not hasattr(sharder, "policy"):
        raise UserError("The Sharder has no policy to sample from. Call its load_policy first.")
    options = options or RolloutOptions(fast_kernels=sharder.options.fast_kernels)
    rollout_class = find_rollout(options, sharder.ranks.device)
    setup = Setup(
        sharder=sharder,
        config=sharder.policy.lm.config,
        options=ROLLOUTS.options_for(rollout_class, options),
        sampling=sampling or Sampling(),
        longest=max_length,
        output_dir=Path(output_dir),
        stop_strings=StopStrings(stop_strings, tokenizer) if stop_strings else None,
    )
    rollout_class.check(setup)
    return RolloutManager(rollout_class, replace(setup, end_tokens=end_tokens(tokenizer, sharder.policy.lm)))
