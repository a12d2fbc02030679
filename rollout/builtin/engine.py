"""Sampling with the policy's own weights, in the training process."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from rollout.base import Request, Rollout, Sampling, Setup
from rollout.builtin.cache import Capacity
from rollout.builtin.choice import choose_decoding
from rollout.builtin.scheduler import Scheduler
from rollout.groups import Completion

log = logging.getLogger("policy_zoo")


class TorchRollout(Rollout):
    """Decodes at most `max_sequences_in_flight` rows at a time, and prefills a micro-batch of tokens at a time."""

    foreign = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.sharder.policy
        self.decoding = choose_decoding(self.model, setup.options.fast_kernels)
        self.decode_steps = 0  # so far, in this rank
        log.info("Rollout: torch, with %s.", self.decoding)

    def sync(self) -> None:
        """There is no copy to bring up to date."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        options = self.setup.options

        def sample(lm: Any) -> list[list[Completion]]:
            if not any(request.seeds for request in requests):
                return [[] for _ in requests]
            capacity = Capacity.for_requests(requests, options.max_sequences_in_flight)
            with self.decoding.decoder(lm, capacity) as decoder:
                scheduler = Scheduler(decoder, sampling, self.setup.end_tokens, options.max_tokens_per_microbatch)
                results = scheduler.run(requests)
            self.decode_steps += scheduler.decode_steps
            return results

        return self.model.run_apart(sample)
