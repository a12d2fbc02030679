"""TRL's GRPO trainer, made ready to be timed in its second step."""

from __future__ import annotations

import random
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel
from trl import GRPOTrainer

WARM_UP_TOKENS = 8
# cuDNN builds a plan for each new shape, and every token of `generate` brings one.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SamplingError(Exception):
    """TRL could not sample. Even if it ran out of memory, smaller micro-batches are no cure."""


class QuickWarmUp(GRPOTrainer):
    """Its first step samples a few tokens, and then trains on made-up samples of every length.

    That spares most of a step, and the update still meets all its shapes and its peak memory before it is timed.
    """

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        warming_up = self.state.global_step == 0
        limit = WARM_UP_TOKENS if warming_up else self.max_completion_length
        self.generation_config.max_new_tokens = limit
        try:
            with sdpa_kernel(WITHOUT_CUDNN):
                samples, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        except Exception as error:
            raise SamplingError(f"TRL's sampling failed: {error}") from error

        # Continuous batching only logs an error, and returns what it has. That would pass for a fast step.
        whole = [ids for ids in samples if ids and (len(ids) >= limit or ids[-1] in self.eos_token_ids)]
        if len(whole) != len(prompt_ids):
            raise SamplingError(f"TRL's sampling finished {len(whole)} of {len(prompt_ids)} samples.")
        if warming_up:
            samples = self._of_every_length(len(samples))
        return samples, *rest

    def _of_every_length(self, count: int) -> list[list[int]]:
        tokens = range(max(self.eos_token_ids) + 1, len(self.processing_class))
        lengths = [max(1, self.max_completion_length * (index + 1) // count) for index in range(count)]
        return [random.Random(length).choices(tokens, k=length) for length in lengths]
