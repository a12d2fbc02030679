"""The built-in Rollout's scheduler for `generate`: which prompts are prefilled, and which sequences decoded, next."""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Callable, Sequence

from rollout.engines.torch.decoders import Decoder
from rollout.engines.torch.kv_cache import CacheSlot
from rollout.engines.torch.sequence_sampler import SampledSequence, SequenceSampler, ended
from rollout.groups import Group
from rollout.interface import OnGroup, Request
from rollout.logprobs.packed import PackedBatch
from sharding import upload


def fit_in_one_prefill(prompts: list[list[int]], max_tokens: int) -> bool:
    """Whether a forward pass of at most `max_tokens` can take all of `prompts`."""
    return PackedBatch.cost([Group(prompt) for prompt in prompts]) <= max_tokens


class ContinuousBatcher:
    """Serves one call of `generate`. When a sequence ends, its slot in the KV cache goes to the next one that waits.

    A sequence is first *waiting* for its prompt's prefill, which also gives its first token. It is then *ready* until a
    slot is free, and *running* until it ends.

    Args:
        decoder: What runs the model and holds the KV cache.
        sampler: What draws the tokens.
        max_prefill_tokens: The most prompt tokens in one forward pass, unless one prompt has more.
    """

    def __init__(self, decoder: Decoder, sampler: SequenceSampler, max_prefill_tokens: int) -> None:
        self._decoder = decoder
        self._sampler = sampler
        self._max_prefill_tokens = max_prefill_tokens
        self._waiting: deque[list[SampledSequence]] = deque()  # one list for each request
        self._ready: deque[SampledSequence] = deque()
        self._running: list[SampledSequence] = []
        self._free_slots = list(range(decoder.capacity.rows))  # a heap
        self._free_prompt_slots = list(range(decoder.capacity.prompts))
        self._prompt_refcounts: Counter[int] = Counter()  # the unfinished sequences of each prompt slot
        self._group_in_slot: dict[int, list[SampledSequence]] = {}  # by prompt slot
        self._ended_groups: list[list[SampledSequence]] = []

    def run(self, requests: Sequence[Request], on_group: OnGroup, is_stopping: Callable[[], bool]) -> None:
        """Sample until all `requests` are done or `is_stopping()`. `on_group` gets each one with seeds as it ends."""
        groups = [[self._new_sequence(request, seed) for seed in request.seeds] for request in requests]
        index_of = {id(group): index for index, group in enumerate(groups)}
        self._waiting.extend(group for group in groups if group)
        while (self._waiting or self._ready or self._running) and not is_stopping():
            self._advance()
            while self._ended_groups:
                group = self._ended_groups.pop()
                on_group(index_of[id(group)], [sequence.completion for sequence in group])

    def _advance(self) -> None:
        if self._waiting and self._free_prompt_slots and len(self._ready) < len(self._free_slots):
            self._prefill()
            return
        if self._decoder.continuous or not self._running:
            self._admit()
        if self._running:
            self._decode()

    def _new_sequence(self, request: Request, seed: int | None) -> SampledSequence:
        """A sequence that has no place in the KV cache yet."""
        slot = CacheSlot(prompt_slot=-1, prompt_length=len(request.prompt_ids), index=-1)
        return self._sampler.new_sequence(request.prompt_ids, seed, request.max_tokens, slot)

    def _prefill(self) -> None:
        """Prefill as many prompts as fit in one forward pass, and sample their sequences' first tokens.

        This may be more sequences than there are free slots, because a few large passes are faster than many small.
        """
        prompts: dict[int, list[int]] = {}  # by prompt slot
        sequences: list[SampledSequence] = []
        prompt_indices: list[int] = []  # for each sequence, its prompt's index in `prompts`
        while self._waiting and self._free_prompt_slots:
            prompt = self._waiting[0][0].context_ids
            if prompts and not fit_in_one_prefill([*prompts.values(), prompt], self._max_prefill_tokens):
                break
            prompt_slot = self._free_prompt_slots.pop()
            self._group_in_slot[prompt_slot] = self._waiting.popleft()
            for sequence in self._group_in_slot[prompt_slot]:
                sequence.slot.prompt_slot = prompt_slot
                self._prompt_refcounts[prompt_slot] += 1
                sequences.append(sequence)
                prompt_indices.append(len(prompts))
            prompts[prompt_slot] = prompt

        logits = self._decoder.prefill(prompts)  # [prompts, vocabulary]
        batch_size = self._decoder.capacity.rows
        for start in range(0, len(sequences), batch_size):
            batch = sequences[start : start + batch_size]
            batch_logits = logits[upload(prompt_indices[start : start + batch_size], logits.device)]
            unfinished = self._sampler.sample_first_tokens(batch, batch_logits)
            self._ready.extend(unfinished)
            for sequence in ended(batch, unfinished):
                self._release_prompt(sequence)

    def _admit(self) -> None:
        """Give the free slots to ready sequences, in order, which keeps those of one prompt next to each other."""
        while self._ready and self._free_slots:
            sequence = self._ready.popleft()
            sequence.slot.index = heapq.heappop(self._free_slots)
            self._running.append(sequence)

    def _decode(self) -> None:
        """Run one or more decode steps on the running sequences, and free the slots of those that end."""
        unfinished = self._sampler.decode(self._running)
        for sequence in ended(self._running, unfinished):
            heapq.heappush(self._free_slots, sequence.slot.index)
            self._release_prompt(sequence)
        self._running = unfinished

    def _release_prompt(self, sequence: SampledSequence) -> None:
        """Free the prompt slot of a sequence that has ended, if no other sequence uses it."""
        prompt_slot = sequence.slot.prompt_slot
        self._prompt_refcounts[prompt_slot] -= 1
        if not self._prompt_refcounts[prompt_slot]:
            self._free_prompt_slots.append(prompt_slot)
            self._ended_groups.append(self._group_in_slot.pop(prompt_slot))
