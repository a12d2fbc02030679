"""The built-in Rollout's schedulers for `generate_turns`: which turns are started, and which are decoded, next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engines.torch.continuous_batching import fit_in_one_prefill
from rollout.engines.torch.decoders import Decoder, ModelCacheDecoder, SavedCache
from rollout.engines.torch.episode_slots import CachedEpisode, CachedPrompt, EpisodeSlots
from rollout.engines.torch.kv_cache import CacheSlot
from rollout.engines.torch.sequence_sampler import SampledSequence, SequenceSampler, ended
from rollout.engines.torch.shared_prompt_decoder import SharedPromptDecoder
from rollout.text.template_text import common_prefix_length
from rollout.turns import EpisodeEnd, Turn, TurnQueue, context_of


class TurnScheduler(ABC):
    """Serves one call of `generate_turns`. It looks for new turns between any two decode steps.

    A turn is *waiting* until the tokens before it are in the KV cache, and then *running* until it ends. Earlier
    episodes go first, so that few are under way at a time.

    Args:
        turns: The episodes.
        sampler: What draws the tokens.
    """

    def __init__(self, turns: TurnQueue, sampler: SequenceSampler) -> None:
        self._turns = turns
        self._sampler = sampler
        self._waiting: list[Turn] = []  # by episode
        self._running: dict[SampledSequence, Turn] = {}

    def run(self, wait_for_events: Callable[[], list[Turn | EpisodeEnd]], is_stopping: Callable[[], bool]) -> None:
        """Sample until the episodes are done or `is_stopping()`. With nothing to do, it calls `wait_for_events`."""
        has_worked = True
        while not self._turns.is_done and not is_stopping():
            self._receive(self._turns.take() if has_worked else wait_for_events())
            has_worked = self._start_turns()
            if self._running and not is_stopping():
                batch = self._decode_batch()
                self._finish_ended(batch, self._sampler.decode(batch))
                has_worked = True

    @abstractmethod
    def _start_turns(self) -> bool:
        """Sample the first tokens of the waiting turns for which there is room. Returns whether there were any."""

    @abstractmethod
    def _keep(self, turn: Turn, sequence: SampledSequence, row: int) -> None:
        """Keep the cache of a turn that has ended in this `row` of the latest batch. Its last token is not in there."""

    @abstractmethod
    def _free(self, episode: int) -> None:
        """Drop the cache of an episode that has ended."""

    def _decode_batch(self) -> list[SampledSequence]:
        return sorted(self._running, key=lambda sequence: (sequence.slot.prompt_slot, sequence.slot.index))

    def _receive(self, events: list[Turn | EpisodeEnd]) -> None:
        for event in events:
            if isinstance(event, EpisodeEnd):
                self._free(event.episode)
                continue
            room = self._turns.requests[event.request].max_tokens
            if not 0 < event.max_tokens <= room - len(event.history):  # it would write into another episode's slot
                raise ValueError(
                    f"A turn of {event.max_tokens} tokens after a history of {len(event.history)} does not fit in its "
                    f"request's max_tokens of {room}."
                )
            self._waiting.append(event)
        if events:
            self._waiting.sort(key=lambda turn: turn.episode)

    def _sample_first_tokens(self, turns: list[Turn], slots: list[CacheSlot], logits: Tensor) -> None:
        """Start `turns` from the `logits` [turns, vocabulary] after their histories."""
        batch = []
        for turn, slot in zip(turns, slots, strict=True):
            sequence = self._sampler.new_sequence(context_of(turn, self._turns), turn.seed, turn.max_tokens, slot)
            self._running[sequence] = turn
            batch.append(sequence)
        self._finish_ended(batch, self._sampler.sample_first_tokens(batch, logits))

    def _finish_ended(self, batch: list[SampledSequence], unfinished: list[SampledSequence]) -> None:
        for sequence in ended(batch, unfinished):
            turn = self._running.pop(sequence)
            self._keep(turn, sequence, batch.index(sequence))
            self._turns.submit(turn, sequence.completion)


class _PlacedTurn(NamedTuple):
    turn: Turn
    episode: CachedEpisode

    @property
    def new_ids(self) -> list[int]:
        """The part of its history that its slot lacks."""
        return self.turn.history[self.episode.slot.length :]


class ContinuousTurnScheduler(TurnScheduler):
    """Decodes all running turns as one batch. The tokens that episodes have gained go through one packed forward pass.

    Args:
        turns: The episodes.
        sampler: What draws the tokens.
        decoder: The sampler's decoder.
        max_prefill_tokens: The most tokens in one forward pass, unless one prompt or one episode has more.
    """

    def __init__(
        self, turns: TurnQueue, sampler: SequenceSampler, decoder: SharedPromptDecoder, max_prefill_tokens: int
    ) -> None:
        super().__init__(turns, sampler)
        self._decoder = decoder
        self._max_prefill_tokens = max_prefill_tokens
        self._slots = EpisodeSlots(decoder.capacity, turns.requests)

    def _start_turns(self) -> bool:
        self._slots.next_step()
        placed = self._place_waiting_turns()
        prompts = dict.fromkeys(episode.prompt for _, episode in placed)
        self._prefill([prompt for prompt in prompts if prompt.logits is None])

        first_turns = [item for item in placed if not item.turn.history]
        if first_turns:
            logits = [episode.prompt.logits for _, episode in first_turns if episode.prompt.logits is not None]
            self._start(first_turns, torch.stack(logits))
        for batch in self._extend_batches([item for item in placed if item.turn.history]):
            slots = [episode.slot for _, episode in batch]
            self._start(batch, self._decoder.extend(slots, [item.new_ids for item in batch]))
        return bool(placed)

    def _place_waiting_turns(self) -> list[_PlacedTurn]:
        """Take the waiting turns that can have a slot. Each slot is cut back to what the turn's history agrees with."""
        # Episodes that have a slot come first, or the others could evict them.
        waiting = sorted(self._waiting, key=lambda turn: turn.episode not in self._slots)
        placed = []
        for turn in waiting:
            episode = self._slots.acquire(turn)
            if episode is None:
                break
            # The history's last token is always computed, for its logits.
            episode.slot.length = common_prefix_length(episode.ids, turn.history[:-1])
            placed.append(_PlacedTurn(turn, episode))
        self._waiting = waiting[len(placed) :]
        return placed

    def _prefill(self, prompts: list[CachedPrompt]) -> None:
        batches: list[list[CachedPrompt]] = []
        for prompt in prompts:
            if batches and fit_in_one_prefill([item.ids for item in (*batches[-1], prompt)], self._max_prefill_tokens):
                batches[-1].append(prompt)
            else:
                batches.append([prompt])
        for batch in batches:
            logits = self._decoder.prefill({prompt.slot: prompt.ids for prompt in batch})  # [prompts, vocabulary]
            for prompt, prompt_logits in zip(batch, logits, strict=True):
                prompt.logits = prompt_logits.clone()  # a view would keep all of them alive

    def _extend_batches(self, placed: list[_PlacedTurn]) -> Iterator[list[_PlacedTurn]]:
        batch: list[_PlacedTurn] = []
        tokens = 0
        for item in placed:
            if batch and tokens + len(item.new_ids) > self._max_prefill_tokens:
                yield batch
                batch = []
                tokens = 0
            batch.append(item)
            tokens += len(item.new_ids)
        if batch:
            yield batch

    def _start(self, batch: list[_PlacedTurn], logits: Tensor) -> None:
        self._sample_first_tokens([turn for turn, _ in batch], [episode.slot for _, episode in batch], logits)

    def _keep(self, turn: Turn, sequence: SampledSequence, row: int) -> None:
        self._slots.keep(turn.episode, turn.history + sequence.completion.ids[:-1])

    def _free(self, episode: int) -> None:
        self._slots.free(episode)


class SerialTurnScheduler(TurnScheduler):
    """For the fallback decoders, whose batch has one context. Only turns with the same history are decoded together.

    Args:
        turns: The episodes.
        sampler: What draws the tokens.
        decoder: The sampler's decoder.
        keeps_episodes: Whether to keep the model's own cache between turns, for at most one episode per row.
    """

    def __init__(self, turns: TurnQueue, sampler: SequenceSampler, decoder: Decoder, keeps_episodes: bool) -> None:
        super().__init__(turns, sampler)
        self._decoder = decoder
        self._resumable = decoder if keeps_episodes and isinstance(decoder, ModelCacheDecoder) else None
        self._saved_episodes: dict[int, SavedCache] = {}
        self._saved_prompt = SavedCache([], None)  # the latest request's

    def _start_turns(self) -> bool:
        if self._running or not self._waiting:
            return False
        first = self._waiting[0]
        batch = [turn for turn in self._waiting if turn.request == first.request and turn.history == first.history]
        batch = batch[: self._decoder.capacity.rows]
        episodes = {turn.episode for turn in batch}
        self._waiting = [turn for turn in self._waiting if turn.episode not in episodes]

        logits = self._prefill(first)  # [1, vocabulary]
        for episode in episodes:
            self._free(episode)
        context_length = len(context_of(first, self._turns))
        slots = [CacheSlot(prompt_slot=0, prompt_length=context_length, index=row) for row in range(len(batch))]
        self._sample_first_tokens(batch, slots, logits.expand(len(batch), -1))
        return True

    def _prefill(self, turn: Turn) -> Tensor:
        """Compute the turn's context, from its episode's cache or its prompt's if that is possible."""
        context = context_of(turn, self._turns)
        decoder = self._resumable
        if decoder is None:
            return self._decoder.prefill({0: context})
        saved = self._saved_episodes.get(turn.episode)
        if saved and decoder.can_resume(saved, context):
            return decoder.resume(saved, context)

        prompt = self._turns.requests[turn.request].prompt_ids
        if self._saved_prompt.ids != prompt:
            logits = decoder.prefill({0: prompt})
            self._saved_prompt = decoder.save(0, prompt)
            if not turn.history:
                return logits
        if decoder.can_resume(self._saved_prompt, context):
            return decoder.resume(self._saved_prompt, context)
        return decoder.prefill({0: context})

    def _keep(self, turn: Turn, sequence: SampledSequence, row: int) -> None:
        if self._resumable is None or len(self._saved_episodes) >= self._decoder.capacity.rows:
            return
        if sequence.slot.length == 0:  # it has ended before any decode step, when the cache has only one row
            row = 0
        ids = sequence.context_ids + sequence.completion.ids[:-1]
        self._saved_episodes[turn.episode] = self._resumable.save(row, ids)

    def _free(self, episode: int) -> None:
        self._saved_episodes.pop(episode, None)
