"""Drawing the next tokens of a batch of sequences, and ending each where it should. A scheduler picks the batch."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.engines.torch.decoders import Decoder
from rollout.engines.torch.kv_cache import CacheSlot
from rollout.engines.torch.token_sampling import next_tokens
from rollout.groups import Completion
from rollout.interface import Sampling
from rollout.text.stop_strings import StopStrings, StopWatcher
from sharding import download, upload


@dataclass(eq=False)
class SampledSequence:
    """The state of one completion, or of one turn of an episode, while it is sampled."""

    context_ids: list[int]  # the tokens that it continues
    max_tokens: int
    rng: random.Random | None  # None for the greedy completion
    completion: Completion
    slot: CacheSlot
    stop_watcher: StopWatcher | None
    seen_tokens: Tensor | None = None  # [vocabulary], bool: those in its context and completion, for the penalty

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may have."""
        return self.max_tokens - len(self.completion.ids)


def ended(sequences: list[SampledSequence], unfinished: list[SampledSequence]) -> list[SampledSequence]:
    """Those of `sequences` that are not among the `unfinished`, in order."""
    continuing = set(unfinished)
    return [sequence for sequence in sequences if sequence not in continuing]


class SequenceSampler:
    """Adds tokens to sequences. Each has its own random generator, so the schedule changes no sample.

    Args:
        decoder: What runs the model and holds the KV cache.
        sampling: The sampling settings.
        end_tokens: The ids of the tokens that end a completion.
        stop_strings: Texts that end a completion.

    Attributes:
        decode_steps: How many decode steps it has run.
    """

    def __init__(
        self, decoder: Decoder, sampling: Sampling, end_tokens: Collection[int], stop_strings: StopStrings | None
    ) -> None:
        self.decode_steps = 0
        self._decoder = decoder
        self._sampling = sampling
        self._end_tokens = end_tokens
        self._stop_strings = stop_strings
        self._sequences_started = 0
        self._tokens_sampled = 0

    def new_sequence(
        self, context_ids: list[int], seed: int | None, max_tokens: int, slot: CacheSlot
    ) -> SampledSequence:
        """A sequence that has no tokens yet."""
        rng = None if seed is None else random.Random(seed)
        stop_watcher = self._stop_strings.watcher() if self._stop_strings else None
        return SampledSequence(context_ids, max_tokens, rng, Completion([]), slot, stop_watcher)

    def sample_first_tokens(self, sequences: list[SampledSequence], logits: Tensor) -> list[SampledSequence]:
        """Sample from the `logits` [sequences, vocabulary] after each context, and return the unfinished sequences."""
        self._sequences_started += len(sequences)
        if self._sampling.repetition_penalty != 1:
            for sequence, seen_tokens in zip(sequences, torch.zeros_like(logits, dtype=torch.bool), strict=True):
                context_ids = upload(sequence.context_ids, logits.device)
                sequence.seen_tokens = seen_tokens.index_fill_(0, context_ids, True)
        return self._sample(sequences, steps=1, next_logits=lambda _: logits)

    def decode(self, sequences: list[SampledSequence]) -> list[SampledSequence]:
        """Run one or more decode steps, and return the unfinished sequences. Those of one prompt must be adjacent."""
        steps = self._steps_until_next_wait(sequences)
        self.decode_steps += steps
        self._decoder.set_batch([sequence.slot for sequence in sequences])
        last_tokens = upload([sequence.completion.ids[-1] for sequence in sequences], self._decoder.device)
        return self._sample(sequences, steps, self._decoder.decode_step, last_tokens)

    def _steps_until_next_wait(self, sequences: list[SampledSequence]) -> int:
        """How many decode steps to queue before the host waits for their tokens.

        A sequence that ends in between wastes its slot until then, so the number is small beside a sample's length.
        """
        mean_length = self._tokens_sampled // self._sequences_started
        fewest_tokens_left = min(sequence.tokens_left for sequence in sequences)
        return min(max(1, mean_length // 4), self._decoder.max_steps_per_wait, fewest_tokens_left)

    def _sample(
        self,
        sequences: list[SampledSequence],
        steps: int,
        next_logits: Callable[..., Tensor],
        tokens: Tensor | None = None,
    ) -> list[SampledSequence]:
        """Sample `steps` tokens for each sequence with one wait for the device, and return the unfinished sequences.

        Args:
            sequences: The batch.
            steps: How many tokens to sample for each.
            next_logits: From each sequence's last token [sequences] to its next logits [sequences, vocabulary].
            tokens: What `next_logits` gets in the first step.
        """
        device = self._decoder.device
        rngs = [sequence.rng for sequence in sequences]
        uniforms = [[rng.random() if rng else 0.0 for rng in rngs] for _ in range(steps)]  # [steps, sequences]
        is_greedy = None
        if not all(rngs):
            is_greedy = upload([rng is None for rng in rngs], device)
        seen_rows = [sequence.seen_tokens for sequence in sequences if sequence.seen_tokens is not None]
        seen_tokens = torch.stack(seen_rows) if seen_rows else None  # [sequences, vocabulary]

        tokens_by_step = []
        logps_by_step = []
        for step_uniforms in upload(uniforms, device, torch.float64):
            tokens, logps = next_tokens(next_logits(tokens), self._sampling, step_uniforms, is_greedy, seen_tokens)
            tokens_by_step.append(tokens)
            logps_by_step.append(logps)
            if seen_tokens is not None:
                seen_tokens.scatter_(1, tokens[:, None], True)
        # Each is [sequences, steps].
        host_tokens, host_logps = download([torch.stack(tokens_by_step, 1), torch.stack(logps_by_step, 1)])

        unfinished = []
        results = zip(sequences, host_tokens.tolist(), host_logps.tolist(), strict=True)
        for index, (sequence, new_ids, new_logps) in enumerate(results):
            if self._append_tokens(sequence, new_ids, new_logps):
                sequence.seen_tokens = None if seen_tokens is None else seen_tokens[index]
                unfinished.append(sequence)
            else:
                sequence.seen_tokens = None
        return unfinished

    def _append_tokens(self, sequence: SampledSequence, tokens: list[int], logps: list[float]) -> bool:
        """Add the tokens to the completion, up to its end. Returns whether the sequence continues."""
        completion = sequence.completion
        for token, logp in zip(tokens, logps, strict=True):
            self._tokens_sampled += 1
            completion.ids.append(token)
            completion.mask.append(True)
            completion.sampling_logps.append(logp)
            completion.finished = token in self._end_tokens
            if completion.finished or not math.isfinite(logp):
                return False
            if sequence.stop_watcher and sequence.stop_watcher.sees_stop(token):
                return False
        return sequence.tokens_left > 0
