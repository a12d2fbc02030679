"""The turns of episodes as vLLM requests, for an engine in this process or on a server."""

from __future__ import annotations

import heapq

from rollout.engines.vllm.sampling_params import VllmBatch, VllmInput, VllmOutput
from rollout.interface import Request, Sampling, Setup
from rollout.turns import Turn, TurnQueue, context_of, turns_among


class TurnFeed:
    """Makes a vLLM request of each turn that arrives, and hands vLLM's output to the turn's environment.

    A request's prompt is the whole episode so far, of which vLLM finds all but the end in its prefix cache. Earlier
    episodes go first. In vLLM's own queue, a second turn would wait for every first one, which could evict its prefix.

    Args:
        turns: The episodes.
        sampling: The sampling settings.
        setup: The Rollout's, for its end tokens and stop strings.
        logprobs_mode: Which log-probs the engine returns.
        max_in_flight: The most turns that vLLM has at a time.
    """

    def __init__(
        self, turns: TurnQueue, sampling: Sampling, setup: Setup, logprobs_mode: str, max_in_flight: int
    ) -> None:
        self._turns = turns
        self._sampling = sampling
        self._setup = setup
        self._logprobs_mode = logprobs_mode
        self._max_in_flight = max_in_flight
        self._waiting: list[tuple[int, Turn]] = []  # a heap, by episode
        self._in_flight: dict[int, tuple[Turn, VllmBatch]] = {}  # by episode

    def take(self, wait: float) -> dict[int, VllmInput]:
        """The requests to start now, by episode. If vLLM has none and none is due, it waits at most `wait` seconds."""
        is_idle = not self._waiting and not self._in_flight
        if not self._turns.is_done:
            for turn in turns_among(self._turns.take(wait if is_idle else 0)):
                heapq.heappush(self._waiting, (turn.episode, turn))

        inputs = {}
        while self._waiting and len(self._in_flight) < self._max_in_flight:
            episode, turn = heapq.heappop(self._waiting)
            batch = self._batch_of(turn)
            self._in_flight[episode] = (turn, batch)
            [inputs[episode]] = batch.inputs()
        return inputs

    def submit(self, episode: int, output: VllmOutput) -> None:
        """Pass on vLLM's `output` for the turn of `episode`."""
        turn, batch = self._in_flight.pop(episode)
        [[completion]] = batch.completions([output])
        self._turns.submit(turn, completion)

    def _batch_of(self, turn: Turn) -> VllmBatch:
        request = Request(context_of(turn, self._turns), [turn.seed], turn.max_tokens)
        setup = self._setup
        return VllmBatch([request], self._sampling, setup.end_tokens, self._logprobs_mode, setup.stop_strings)
