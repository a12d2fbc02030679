"""The turns of episodes as requests to a vLLM engine in this process."""

from __future__ import annotations

import heapq
from dataclasses import replace

from rollout.engines.sample_requests import SampleRequest
from rollout.engines.vllm.sampling_params import VllmInput, VllmOutput, completion_of, sampling_parameters
from rollout.turns import Turn, TurnQueue, context_of, turns_among


class TurnFeed:
    """Makes a vLLM request of each turn that arrives, and hands vLLM's output to the turn's environment.

    A request's prompt is the whole episode so far, of which vLLM finds all but the end in its prefix cache. Earlier
    episodes go first. In vLLM's own queue, a second turn would wait for every first one, which could evict its prefix.

    Args:
        turns: The episodes.
        template: What all of the turns' requests have in common.
        max_in_flight: The most turns that vLLM has at a time.
    """

    def __init__(self, turns: TurnQueue, template: SampleRequest, max_in_flight: int) -> None:
        self._turns = turns
        self._template = template
        self._max_in_flight = max_in_flight
        self._waiting: list[tuple[int, Turn]] = []  # a heap, by episode
        self._in_flight: dict[int, tuple[Turn, SampleRequest]] = {}  # by episode

    def take(self, wait: float) -> dict[int, VllmInput]:
        """The requests to start now, by episode. If vLLM has none and none is due, it waits at most `wait` seconds."""
        is_idle = not self._waiting and not self._in_flight
        if not self._turns.is_done:
            for turn in turns_among(self._turns.take(wait if is_idle else 0)):
                heapq.heappush(self._waiting, (turn.episode, turn))

        inputs = {}
        while self._waiting and len(self._in_flight) < self._max_in_flight:
            episode, turn = heapq.heappop(self._waiting)
            prompt_ids = context_of(turn, self._turns)
            request = replace(self._template, prompt_ids=prompt_ids, seed=turn.seed, max_tokens=turn.max_tokens)
            self._in_flight[episode] = (turn, request)
            inputs[episode] = (prompt_ids, sampling_parameters(request))
        return inputs

    def submit(self, episode: int, output: VllmOutput) -> None:
        """Pass on vLLM's `output` for the turn of `episode`."""
        turn, request = self._in_flight.pop(episode)
        self._turns.submit(turn, completion_of(request, output))
