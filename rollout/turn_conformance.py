"""The conformance check's calls of `Rollout.generate_turns` and `Rollout.generate_groups`, on all ranks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from rollout.expected_samples import require
from rollout.groups import Completion
from rollout.interface import Request, Sampling
from rollout.manager import RolloutManager
from rollout.scripted_turns import EPISODE_TOKENS, ScriptedTurns
from rollout.turns import context_of

SampledTurn = tuple[Request, Completion]  # the request that asks `generate` for the same turn, and what was sampled
Result = TypeVar("Result")


class TurnCheckingManager(RolloutManager):
    """A RolloutManager that can call each of the Rollout's sampling methods, and give all ranks the results."""

    def play_episodes(self, requests: Sequence[Request], sampling: Sampling) -> list[SampledTurn]:
        """The turns of scripted episodes. A single request leaves the other ranks without episodes."""

        def play(own_requests: list[Request]) -> list[SampledTurn]:
            queue = ScriptedTurns(own_requests)
            self._rollout.generate_turns(queue, sampling)
            require(queue.is_done, "`generate_turns` has returned before its episodes were done.")
            return [
                (Request(context_of(turn, queue), [turn.seed], turn.max_tokens), completion)
                for turn, completion in sorted(queue.sampled, key=lambda pair: pair[0].episode)
            ]

        return self._on_all_ranks([replace(request, max_tokens=EPISODE_TOKENS) for request in requests], play)

    def call_generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """What the Rollout's `generate` returns. A run calls it only through the default `generate_groups`."""
        return self._on_all_ranks(requests, lambda own_requests: self._rollout.generate(own_requests, sampling))

    def call_generate_groups(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Each request's completions, as they were at the moment when `generate_groups` handed them over."""

        def collect(own_requests: list[Request]) -> list[list[Completion]]:
            handed_over: list[tuple[int, list[Completion]]] = []
            threads = {threading.current_thread()}

            def on_group(index: int, completions: list[Completion]) -> None:
                threads.add(threading.current_thread())
                handed_over.append((index, [completion.copy() for completion in completions]))

            self._rollout.generate_groups(own_requests, sampling, on_group)
            indices = sorted(index for index, _ in handed_over)
            require(indices == list(range(len(own_requests))), "`generate_groups` does not hand over each group once.")
            require(len(threads) == 1, "`generate_groups` hands over a group in another thread than its own.")
            return [dict(handed_over)[index] for index in indices]

        return self._on_all_ranks(requests, collect)

    def _on_all_ranks(self, requests: Sequence[Request], work: Callable[[list[Request]], list[Result]]) -> list[Result]:
        """Call `work` on each rank's share of `requests`, and join the results."""
        own_requests = [requests[index] for index in self.own_share([request.cost for request in requests])]
        own_results: list[Result] = []
        self.run(lambda: own_results.extend(work(own_requests) if self._samples_here else []))
        return list(chain.from_iterable(self._ranks.gather(own_results)))
