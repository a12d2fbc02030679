"""The built-in Rollout, `--rollout torch`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from rollout.engines.sample_requests import in_order_of_requests
from rollout.engines.torch.continuous_batching import ContinuousBatcher
from rollout.engines.torch.decoder_selection import DecoderConfig, choose_decoder_config, choose_turn_config
from rollout.engines.torch.decoders import Decoder
from rollout.engines.torch.kv_cache import CacheCapacity
from rollout.engines.torch.sequence_sampler import SequenceSampler
from rollout.engines.torch.shared_prompt_decoder import SharedPromptDecoder
from rollout.engines.torch.turn_scheduling import ContinuousTurnScheduler, SerialTurnScheduler, TurnScheduler
from rollout.groups import Completion
from rollout.interface import OnGroup, Request, Rollout, Sampling, Setup
from rollout.turns import POLL_SECONDS, SHORT_POLL_SECONDS, EpisodeEnd, Turn, TurnQueue

log = logging.getLogger("policy_zoo")


class TorchRollout(Rollout):
    """Samples with the policy's own weights, in the training process.

    It decodes at most `max_sequences_in_flight` sequences at once, and prefills at most `max_tokens_per_microbatch`
    tokens in one forward pass. The KV cache exists only during `generate` or `generate_turns`.

    Attributes:
        model: The policy.
        decoding: The Decoder and the fast paths that passed their start-up checks.
        decode_steps: How many decode steps this rank has run so far.
    """

    foreign = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.sharder.policy
        self.decoding = choose_decoder_config(self.model, setup.options.fast_kernels)
        self.decode_steps = 0
        log.info("Rollout: torch, with %s.", self.decoding)

    @cached_property
    def turn_decoding(self) -> DecoderConfig:
        """`decoding` for episodes. It takes further checks, which a run without episodes is spared."""
        return choose_turn_config(self.model, self.decoding, self.setup.options.fast_kernels)

    def sync(self) -> None:
        """Do nothing, as there is no copy of the weights to update."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return in_order_of_requests(self._sample_groups, requests, sampling)

    def generate_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        self._sample_groups(requests, sampling, on_group)

    def _sample_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        options = self.setup.options
        for index, request in enumerate(requests):
            if not request.seeds:
                on_group(index, [])

        def sample(lm: Any) -> None:
            # A rank with nothing to sample still enters `run_apart`, which gathers sharded weights with the others.
            if not any(request.seeds for request in requests):
                return
            capacity = CacheCapacity.for_requests(requests, options.max_sequences_in_flight)
            with self.decoding.open_decoder(lm, capacity) as decoder:
                sampler = SequenceSampler(decoder, sampling, self.setup.end_tokens, self.setup.stop_strings)
                batcher = ContinuousBatcher(decoder, sampler, options.max_tokens_per_microbatch)
                batcher.run(requests, on_group, self._is_stopping)
            self.decode_steps += sampler.decode_steps

        self.model.run_apart(sample)

    def generate_turns(self, turns: TurnQueue, sampling: Sampling) -> None:
        decoding = self.turn_decoding

        def sample(lm: Any) -> None:
            # As in `generate`, a rank without episodes still enters `run_apart`.
            if not any(request.seeds for request in turns.requests):
                turns.take()
                return
            capacity = CacheCapacity.for_requests(turns.requests, self.setup.options.max_sequences_in_flight)
            with decoding.open_decoder(lm, capacity) as decoder:
                sampler = SequenceSampler(decoder, sampling, self.setup.end_tokens, self.setup.stop_strings)
                scheduler = self._turn_scheduler(turns, sampler, decoder)
                scheduler.run(lambda: self._wait_for_events(turns, lm), self._is_stopping)
            self.decode_steps += sampler.decode_steps

        self.model.run_apart(sample)

    def _turn_scheduler(self, turns: TurnQueue, sampler: SequenceSampler, decoder: Decoder) -> TurnScheduler:
        if isinstance(decoder, SharedPromptDecoder):
            return ContinuousTurnScheduler(turns, sampler, decoder, self.setup.options.max_tokens_per_microbatch)
        return SerialTurnScheduler(turns, sampler, decoder, self.turn_decoding.keeps_episodes)

    def _wait_for_events(self, turns: TurnQueue, lm: Any) -> list[Turn | EpisodeEnd]:
        if self.model.samples_alone:
            return turns.take(POLL_SECONDS)
        # The other ranks' forward passes need this rank's shards, so it joins them with a dummy pass.
        lm(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self.model.device), use_cache=False)
        return turns.take(SHORT_POLL_SECONDS)

    def _is_stopping(self) -> bool:
        return bool(self.model.ranks.signals.received)
