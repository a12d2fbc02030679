"""The conformance check of `Rollout.generate_turns`: each turn has to be what `generate` gives for its context."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from rollout.groups import Completion
from rollout.interface import Request, Sampling
from rollout.manager import RolloutManager
from rollout.scripted_turns import EPISODE_TOKENS, ScriptedTurns
from rollout.turns import context_of

_SampledTurn = tuple[Request, Completion]  # the request that asks `generate` for the same turn, and what was sampled


class TurnCheckingManager(RolloutManager):
    """A RolloutManager that can also run scripted episodes, and compare their turns with `generate`."""

    def check_turns(self, requests: Sequence[Request], sampling: Sampling, tolerance: float) -> None:
        """Raise AssertionError unless each turn has the tokens of `generate`, and log-probs within `tolerance`."""
        requests = [replace(request, max_tokens=EPISODE_TOKENS) for request in requests]
        turns = self._sample_turns(requests, sampling)
        expected_completions = self.generate([request for request, _ in turns], sampling)
        for (_, found), [expected] in zip(turns, expected_completions, strict=True):
            if (found.ids, found.finished) != (expected.ids, expected.finished):
                raise AssertionError("A turn differs from what `generate` gives for its prompt, history and seed.")
            error = max(abs(a - b) for a, b in zip(found.sampling_logps, expected.sampling_logps, strict=True))
            if not error < tolerance or found.untempered != expected.untempered:
                raise AssertionError(f"A turn's log-probs are off by {error:.2g}: is its episode's cache stale?")

    def _sample_turns(self, requests: list[Request], sampling: Sampling) -> list[_SampledTurn]:
        """The turns of all ranks. A single request leaves the other ranks without episodes."""
        self._sync()
        rollout = self._rollout

        def serve(own_requests: list[Request]) -> list[_SampledTurn]:
            queue = ScriptedTurns(own_requests)
            rollout.generate_turns(queue, sampling)
            if not queue.is_done:
                raise AssertionError("`generate_turns` has returned before its episodes were done.")
            return [
                (Request(context_of(turn, queue), [turn.seed], turn.max_tokens), completion)
                for turn, completion in sorted(queue.sampled, key=lambda pair: pair[0].episode)
            ]

        if rollout.remote:
            return self._ranks.on_first(lambda: serve(requests))
        own_turns = serve(self._ranks.share(requests, [request.cost for request in requests]))
        return list(chain.from_iterable(self._ranks.gather(own_turns)))
