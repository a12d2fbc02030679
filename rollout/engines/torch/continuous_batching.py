"""The scheduler of the built-in Rollout: which prompts are prefilled, and which sequences are decoded, next."""

from __future__ import annotations

import heapq
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.engines.torch.decoders import Decoder
from rollout.engines.torch.kv_cache import CacheSlot
from rollout.engines.torch.token_sampling import next_tokens
from rollout.groups import Completion, Group
from rollout.interface import Request, Sampling
from rollout.logprobs.packed import PackedBatch
from rollout.text.stop_strings import StopStrings, StopWatcher
from sharding import download, upload


@dataclass(eq=False)
class _Sequence:
    """The state of one completion while it is sampled."""

    request: Request
    rng: random.Random | None  # None for the greedy completion
    completion: Completion
    slot: CacheSlot
    seen_tokens: Tensor | None = None  # [vocabulary], bool: those in its prompt and completion, for the penalty
    stop_watcher: StopWatcher | None = None

    @classmethod
    def new(cls, request: Request, seed: int | None, stop_strings: StopStrings | None) -> _Sequence:
        """A sequence that has no tokens and no place in the KV cache yet."""
        rng = None if seed is None else random.Random(seed)
        slot = CacheSlot(prompt_slot=-1, prompt_length=len(request.prompt_ids), index=-1)
        return cls(request, rng, Completion([]), slot, stop_watcher=stop_strings.watcher() if stop_strings else None)

    @property
    def tokens_left(self) -> int:
        """How many more tokens the request allows."""
        return self.request.max_tokens - len(self.completion.ids)


class ContinuousBatcher:
    """Serves one call of `generate`. When a sequence ends, its slot in the KV cache goes to the next one that waits.

    A sequence is first *waiting* for its prompt's prefill, which also gives its first token. It is then *ready* until a
    slot is free, and *running* until it ends. Each has its own random generator, so the schedule changes no sample.

    Args:
        decoder: What runs the model and holds the KV cache.
        sampling: The sampling settings.
        end_tokens: The ids of the tokens that end a completion.
        max_prefill_tokens: The most prompt tokens in one forward pass, unless one prompt has more.
        stop_strings: Texts that end a completion.

    Attributes:
        decode_steps: How many decode steps it has run.
    """

    def __init__(
        self,
        decoder: Decoder,
        sampling: Sampling,
        end_tokens: Collection[int],
        max_prefill_tokens: int,
        stop_strings: StopStrings | None = None,
    ) -> None:
        self.decode_steps = 0
        self._decoder = decoder
        self._sampling = sampling
        self._end_tokens = end_tokens
        self._stop_strings = stop_strings
        self._max_prefill_tokens = max_prefill_tokens
        self._waiting: deque[list[_Sequence]] = deque()  # one list for each request
        self._ready: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._free_slots = list(range(decoder.capacity.rows))  # a heap
        self._free_prompt_slots = list(range(decoder.capacity.prompts))
        self._prompt_refcounts: Counter[int] = Counter()  # the unfinished sequences of each prompt slot
        self._sequences_started = 0
        self._tokens_sampled = 0

    def run(self, requests: Sequence[Request], is_stopping: Callable[[], bool]) -> list[list[Completion]]:
        """Sample until all `requests` are done or `is_stopping()`, and return the completions of each."""
        groups = [[_Sequence.new(request, seed, self._stop_strings) for seed in request.seeds] for request in requests]
        self._waiting.extend(group for group in groups if group)
        while (self._waiting or self._ready or self._running) and not is_stopping():
            if self._waiting and self._free_prompt_slots and len(self._ready) < len(self._free_slots):
                self._prefill()
                continue
            if self._decoder.continuous or not self._running:
                self._admit()
            if self._running:
                self._decode()
        return [[sequence.completion for sequence in group] for group in groups]

    def _prefill(self) -> None:
        """Prefill as many prompts as fit in one forward pass, and sample their sequences' first tokens.

        This may be more sequences than there are free slots, because a few large passes are faster than many small.
        """
        prompts: dict[int, list[int]] = {}  # by prompt slot
        sequences: list[_Sequence] = []
        prompt_indices: list[int] = []  # for each sequence, its prompt's index in `prompts`
        while self._waiting and self._free_prompt_slots:
            prompt = self._waiting[0][0].request.prompt_ids
            if prompts and not self._fit_in_one_prefill([*prompts.values(), prompt]):
                break
            prompt_slot = self._free_prompt_slots.pop()
            for sequence in self._waiting.popleft():
                sequence.slot.prompt_slot = prompt_slot
                self._prompt_refcounts[prompt_slot] += 1
                sequences.append(sequence)
                prompt_indices.append(len(prompts))
            prompts[prompt_slot] = prompt

        logits = self._decoder.prefill(prompts)  # [prompts, vocabulary]
        self._sequences_started += len(sequences)
        batch_size = self._decoder.capacity.rows
        for start in range(0, len(sequences), batch_size):
            batch = slice(start, start + batch_size)
            self._sample_first_tokens(sequences[batch], logits[upload(prompt_indices[batch], logits.device)])

    def _fit_in_one_prefill(self, prompts: list[list[int]]) -> bool:
        return PackedBatch.cost([Group(prompt) for prompt in prompts]) <= self._max_prefill_tokens

    def _sample_first_tokens(self, sequences: list[_Sequence], logits: Tensor) -> None:
        """Sample from the prefill's `logits` [sequences, vocabulary]. The sequences that do not end become ready."""
        if self._sampling.repetition_penalty != 1:
            for sequence, seen_tokens in zip(sequences, torch.zeros_like(logits, dtype=torch.bool), strict=True):
                prompt_ids = upload(sequence.request.prompt_ids, logits.device)
                sequence.seen_tokens = seen_tokens.index_fill_(0, prompt_ids, True)
        self._ready.extend(self._sample(sequences, steps=1, next_logits=lambda _: logits))

    def _admit(self) -> None:
        """Give the free slots to ready sequences, in order, which keeps those of one prompt next to each other."""
        while self._ready and self._free_slots:
            sequence = self._ready.popleft()
            sequence.slot.index = heapq.heappop(self._free_slots)
            self._running.append(sequence)

    def _decode(self) -> None:
        """Run one or more decode steps on the running sequences, and free the slots of those that end."""
        steps = self._steps_until_next_wait()
        self._decoder.set_batch([sequence.slot for sequence in self._running])
        last_tokens = upload([sequence.completion.ids[-1] for sequence in self._running], self._decoder.device)
        unfinished = self._sample(self._running, steps, self._decoder.decode_step, last_tokens)
        self.decode_steps += steps
        for sequence in set(self._running).difference(unfinished):
            heapq.heappush(self._free_slots, sequence.slot.index)
        self._running = unfinished

    def _steps_until_next_wait(self) -> int:
        """How many decode steps to queue before the host waits for their tokens.

        A sequence that ends in between wastes its slot until then, so the number is small beside a sample's length.
        """
        mean_length = self._tokens_sampled // self._sequences_started
        fewest_tokens_left = min(sequence.tokens_left for sequence in self._running)
        return min(max(1, mean_length // 4), self._decoder.max_steps_per_wait, fewest_tokens_left)

    def _sample(
        self, sequences: list[_Sequence], steps: int, next_logits: Callable[..., Tensor], tokens: Tensor | None = None
    ) -> list[_Sequence]:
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
                self._finish(sequence)
        return unfinished

    def _append_tokens(self, sequence: _Sequence, tokens: list[int], logps: list[float]) -> bool:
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

    def _finish(self, sequence: _Sequence) -> None:
        """Free the sequence's prompt slot, if no other sequence uses it."""
        sequence.seen_tokens = None
        prompt_slot = sequence.slot.prompt_slot
        self._prompt_refcounts[prompt_slot] -= 1
        if not self._prompt_refcounts[prompt_slot]:
            self._free_prompt_slots.append(prompt_slot)
