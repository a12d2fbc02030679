"""The built-in Rollout, `--rollout torch`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from rollout.engines.torch.continuous_batching import ContinuousBatcher
from rollout.engines.torch.decoder_selection import choose_decoder_config
from rollout.engines.torch.kv_cache import CacheCapacity
from rollout.groups import Completion
from rollout.interface import Request, Rollout, Sampling, Setup

log = logging.getLogger("policy_zoo")


class TorchRollout(Rollout):
    """Samples with the policy's own weights, in the training process.

    It decodes at most `max_sequences_in_flight` sequences at once, and prefills at most `max_tokens_per_microbatch`
    tokens in one forward pass. The KV cache exists only during `generate`.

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

    def sync(self) -> None:
        """Do nothing, as there is no copy of the weights to update."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        options = self.setup.options

        def sample(lm: Any) -> list[list[Completion]]:
            # A rank with nothing to sample still enters `run_apart`, which gathers sharded weights with the others.
            if not any(request.seeds for request in requests):
                return [[] for _ in requests]
            capacity = CacheCapacity.for_requests(requests, options.max_sequences_in_flight)
            with self.decoding.open_decoder(lm, capacity) as decoder:
                batcher = ContinuousBatcher(
                    decoder, sampling, self.setup.end_tokens, options.max_tokens_per_microbatch, self.setup.stop_strings
                )
                results = batcher.run(requests, is_stopping=lambda: bool(self.model.ranks.signals.received))
            self.decode_steps += batcher.decode_steps
            return results

        return self.model.run_apart(sample)
