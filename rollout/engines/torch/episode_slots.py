"""Which episodes and prompts have a slot in the KV cache, and which of them gives it up when there are too few."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rollout.engines.torch.kv_cache import CacheCapacity, CacheSlot
from rollout.interface import Request
from rollout.turns import Turn

PATIENCE_STEPS = 8  # an episode whose environment replies within this many of the scheduler's steps keeps its slot


@dataclass(eq=False)
class CachedPrompt:
    """A request's prompt in the KV cache."""

    slot: int
    ids: list[int]
    logits: Tensor | None = None  # [vocabulary], after its last token. None until it has been prefilled


@dataclass(eq=False)
class CachedEpisode:
    """An episode in the KV cache."""

    prompt: CachedPrompt
    slot: CacheSlot
    ids: list[int] = field(default_factory=list)  # what its slot held at the end of its last turn
    idle_since: int | None = None  # the step in which that turn ended. None while it has a turn to sample


class EpisodeSlots:
    """Hands out the slots of the KV cache. An episode keeps its own between turns, while its environment works.

    With more episodes than slots, slow environments could leave the device with little to do. So while fewer than half
    of the slots are in use for sampling, a turn may evict an idle episode, whose next turn computes its history again.

    Args:
        capacity: How many slots there are.
        requests: The episodes' prompts.
    """

    def __init__(self, capacity: CacheCapacity, requests: Sequence[Request]) -> None:
        self._capacity = capacity
        self._requests = requests
        self._episodes: dict[int, CachedEpisode] = {}  # by number
        self._prompts: dict[int, CachedPrompt] = {}  # by request, oldest first
        self._free_slots = list(range(capacity.rows))  # a heap
        self._step = 0

    def __contains__(self, episode: int) -> bool:
        return episode in self._episodes

    def next_step(self) -> None:
        """Count a step of the scheduler, in which it decodes or waits for the environments."""
        self._step += 1

    def acquire(self, turn: Turn) -> CachedEpisode | None:
        """The place of the turn's episode, which is empty if it had none. None if there is no room for it yet."""
        if turn.episode in self._episodes:
            self._episodes[turn.episode].idle_since = None
            return self._episodes[turn.episode]

        if not self._free_slots and not self._evictable():
            return None
        prompt = self._prompts.get(turn.request) or self._add_prompt(turn.request)
        if prompt is None:
            return None
        if not self._free_slots:
            evictable = self._evictable()
            self.free(min(evictable, key=lambda number: len(evictable[number].ids)))  # the cheapest to compute again
        slot = CacheSlot(prompt.slot, len(prompt.ids), index=heapq.heappop(self._free_slots))
        self._episodes[turn.episode] = CachedEpisode(prompt, slot)
        return self._episodes[turn.episode]

    def keep(self, episode: int, ids: list[int]) -> None:
        """Note that the episode's turn has ended, with `ids` in its slot."""
        self._episodes[episode].ids = ids
        self._episodes[episode].idle_since = self._step

    def free(self, episode: int) -> None:
        """Give up the episode's slot, if it has one. Its prompt stays until another needs that slot."""
        if episode in self._episodes:
            heapq.heappush(self._free_slots, self._episodes.pop(episode).slot.index)

    def _add_prompt(self, request: int) -> CachedPrompt | None:
        slot: int | None = len(self._prompts)
        if slot == self._capacity.prompts:
            slot = self._evict_prompt()
        if slot is None:
            return None
        self._prompts[request] = CachedPrompt(slot, self._requests[request].prompt_ids)
        return self._prompts[request]

    def _evict_prompt(self) -> int | None:
        """Drop the prompt with the fewest episodes, if all of them can be evicted, and return its slot."""
        users: dict[CachedPrompt, set[int]] = {prompt: set() for prompt in self._prompts.values()}
        for number, episode in self._episodes.items():
            users[episode.prompt].add(number)
        evictable = self._evictable().keys()
        candidates = [request for request, prompt in self._prompts.items() if users[prompt] <= evictable]
        if not candidates:
            return None
        prompt = self._prompts.pop(min(candidates, key=lambda request: len(users[self._prompts[request]])))
        for number in users[prompt]:
            self.free(number)
        return prompt.slot

    def _evictable(self) -> dict[int, CachedEpisode]:
        """The episodes that may lose their slots now, by number."""
        sampling = sum(episode.idle_since is None for episode in self._episodes.values())
        if 2 * sampling >= self._capacity.rows:
            return {}
        deadline = self._step - PATIENCE_STEPS
        return {
            number: episode
            for number, episode in self._episodes.items()
            if episode.idle_since is not None and episode.idle_since <= deadline
        }
