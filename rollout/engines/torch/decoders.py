"""The Decoder interface, and the two fallback decoders, which use the model's own attention."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rollout.engines.torch.kv_cache import CacheCapacity, CacheSlot
from rollout.logprobs.path_selection import longrope_threshold
from sharding import upload


class Decoder(ABC):
    """Runs the model for the scheduler. It holds prompts and completions in slots, and extends them token by token.

    Args:
        lm: The Hugging Face model.
        capacity: How many prompts and completions it has to hold, and how long they can be.

    Attributes:
        description: How it decodes, for the log.
        continuous: Whether a batch can mix prompts and lengths, so that a sequence can start while others are running.
            That needs our own attention.
        max_steps_per_wait: The most decode steps to queue before the host checks which sequences have ended. Each check
            waits for the device.
    """

    description: ClassVar[str]
    continuous: ClassVar[bool] = False
    max_steps_per_wait = 1

    def __init__(self, lm: Any, capacity: CacheCapacity) -> None:
        self.lm = lm
        self.device = lm.device
        self.capacity = capacity

    @abstractmethod
    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        """Put `prompts`, keyed by prompt slot, in the KV cache. Returns their last logits, [prompts, vocabulary]."""

    @abstractmethod
    def set_batch(self, slots: Sequence[CacheSlot]) -> None:
        """Make the sequences in `slots` the rows of the next steps. Those of one prompt must be next to each other."""

    @abstractmethod
    def decode_step(self, tokens: Tensor) -> Tensor:
        """Append `tokens` [rows] and add 1 to each slot's `length`. Returns the next logits, [rows, vocabulary]."""


class UncachedDecoder(Decoder):
    """Recomputes the full sequences for every token, which works for any model. It holds one prompt at a time."""

    description = "no KV cache, which is slow"
    _prompt: Tensor  # [1, prompt tokens]
    _ids: Tensor  # [rows, tokens so far], including the prompt

    def __init__(self, lm: Any, capacity: CacheCapacity) -> None:
        super().__init__(lm, capacity)
        self._forward_parameters = inspect.signature(lm.forward).parameters
        self._slots: Sequence[CacheSlot] = ()

    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        self._prompt = upload(list(prompts.values()), self.device)
        return self._logits_from_scratch(self._prompt)

    def set_batch(self, slots: Sequence[CacheSlot]) -> None:
        # A batch either starts from the prompt, or is the previous batch without the sequences that have ended.
        if slots[0].length == 0:
            self._start_batch(len(slots))
        elif len(slots) < len(self._slots):
            previous_rows = {slot.index: row for row, slot in enumerate(self._slots)}
            self._keep_rows(upload([previous_rows[slot.index] for slot in slots], self.device))
        self._slots = slots

    def decode_step(self, tokens: Tensor) -> Tensor:
        for slot in self._slots:
            slot.length += 1
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        return self._next_logits()

    def _start_batch(self, batch_size: int) -> None:
        self._ids = self._prompt.expand(batch_size, -1)

    def _keep_rows(self, rows: Tensor) -> None:
        self._ids = self._ids[rows]

    def _next_logits(self) -> Tensor:
        return self._logits_from_scratch(self._ids)

    def _logits_from_scratch(self, ids: Tensor) -> Tensor:
        """The logits [rows, vocabulary] after the last of `ids`, from a forward pass over all of them."""
        return self._forward(ids, use_cache=False).logits[:, -1]

    def _forward(self, ids: Tensor, **options: Any) -> Any:
        if "logits_to_keep" in self._forward_parameters:
            options["logits_to_keep"] = 1
        return self.lm(input_ids=ids, **options)


class SavedCache(NamedTuple):
    """A model's own cache for one sequence, and the tokens that it holds."""

    ids: list[int]
    cache: Any


class ModelCacheDecoder(UncachedDecoder):
    """Uses the model's own cache, whatever state its layers keep in it. The prompt's cache is copied for each row."""

    description = "the model's own cache, one prompt at a time"
    _cache: Any  # of the latest forward pass
    _prompt_cache: Any

    def __init__(self, lm: Any, capacity: CacheCapacity) -> None:
        super().__init__(lm, capacity)
        self._longrope_threshold = longrope_threshold(lm.config)

    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        logits = super().prefill(prompts)
        self._prompt_cache = self._cache
        return logits

    def save(self, row: int, ids: list[int]) -> SavedCache:
        """A copy of the cache of one `row` of the latest forward pass, which has seen the tokens `ids`."""
        cache = copy.deepcopy(self._cache)
        cache.reorder_cache(upload([row], self.device))
        return SavedCache(ids, cache)

    def can_resume(self, saved: SavedCache, prompt: list[int]) -> bool:
        """Whether `prompt` goes on from `saved`. A layer's state cannot be rolled back to a shorter prefix."""
        cached = len(saved.ids)
        threshold = self._longrope_threshold
        if threshold is not None and cached <= threshold < len(prompt):
            return False
        return cached < len(prompt) and prompt[:cached] == saved.ids

    def resume(self, saved: SavedCache, prompt: list[int]) -> Tensor:
        """Like `prefill` of one `prompt`, but only the tokens after those in `saved` are computed."""
        self._prompt = upload([prompt], self.device)
        self._cache = copy.deepcopy(saved.cache)
        logits = self._forward_after_cache(self._prompt, first_position=len(saved.ids))
        self._prompt_cache = self._cache
        return logits

    def _start_batch(self, batch_size: int) -> None:
        super()._start_batch(batch_size)
        self._cache = copy.deepcopy(self._prompt_cache)
        self._cache.reorder_cache(torch.zeros(batch_size, dtype=torch.long, device=self.device))  # repeats row 0

    def _keep_rows(self, rows: Tensor) -> None:
        super()._keep_rows(rows)
        self._cache.reorder_cache(rows)

    @property
    def _cache_argument(self) -> str:
        """The cache's name in the model's inputs and outputs. It varies by architecture and transformers version."""
        for name in ("cache_params", "cache"):
            if name in self._forward_parameters:
                return name
        return "past_key_values"

    def _next_logits(self) -> Tensor:
        position = self._ids.shape[1] - 1
        if position == self._longrope_threshold:  # the rotary frequencies change here, so every cached key is stale
            return self._logits_from_scratch(self._ids)
        return self._forward_after_cache(self._ids, position)

    def _forward_after_cache(self, ids: Tensor, first_position: int) -> Tensor:
        """The logits after `ids` [rows, tokens], of which those before `first_position` are in the cache."""
        new_ids = ids[:, first_position:]
        options = {self._cache_argument: self._cache}
        if "position_ids" in self._forward_parameters:
            positions = torch.arange(first_position, ids.shape[1], device=self.device)
            options["position_ids"] = positions.repeat(len(ids), 1)
        return self._forward_and_keep_cache(new_ids, **options)

    def _logits_from_scratch(self, ids: Tensor) -> Tensor:
        return self._forward_and_keep_cache(ids)

    def _forward_and_keep_cache(self, ids: Tensor, **options: Any) -> Tensor:
        output = self._forward(ids, use_cache=True, **options)
        self._cache = output[self._cache_argument]
        return output.logits[:, -1]
