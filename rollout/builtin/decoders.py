"""The Decoder interface, and the two decoders that leave a model's attention alone."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.builtin.cache import Capacity, Seat
from rollout.logprobs.choice import rope_switch
from sharding.launch.transfers import upload


class Decoder(ABC):
    """Holds prompts and their completions in slots, and continues the completions one token at a time."""

    description: ClassVar[str]
    # It mixes prompts and lengths in a batch, so a row can start while others go on. Only our own attention can.
    continuous: ClassVar[bool] = False
    max_stride = 1  # decode steps between two looks at which rows have ended, as each look waits for the device

    def __init__(self, lm: Any, capacity: Capacity) -> None:
        self.lm = lm
        self.device = lm.device
        self.capacity = capacity

    @abstractmethod
    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        """Put the prompts, given by their slots, in the cache. Returns their last logits [prompts, vocabulary]."""

    @abstractmethod
    def seat(self, seats: Sequence[Seat]) -> None:
        """Make these the rows of the next steps. A prompt's rows are next to each other."""

    @abstractmethod
    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and count it in the row's seat. Returns the next logits [rows, vocabulary]."""


class Uncached(Decoder):
    """Runs the whole text for every token, which suits any model."""

    description = "no cache, which is slow"
    ids: Tensor  # [rows, tokens so far]

    def __init__(self, lm: Any, capacity: Capacity) -> None:
        super().__init__(lm, capacity)
        self.arguments = inspect.signature(lm.forward).parameters
        self.seats: Sequence[Seat] = ()

    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        self.prompt = upload(list(prompts.values()), self.device)  # [1, prompt]
        return self._whole(self.prompt)

    def seat(self, seats: Sequence[Seat]) -> None:
        if seats[0].length == 0:
            self._begin(len(seats))
        elif len(seats) < len(self.seats):
            rows = {seat.slot: row for row, seat in enumerate(self.seats)}
            self._keep(upload([rows[seat.slot] for seat in seats], self.device))
        self.seats = seats

    def advance(self, tokens: Tensor) -> Tensor:
        for seat in self.seats:
            seat.length += 1
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        return self._next()

    def _begin(self, rows: int) -> None:
        self.ids = self.prompt.expand(rows, -1)

    def _keep(self, rows: Tensor) -> None:
        self.ids = self.ids[rows]

    def _next(self) -> Tensor:
        return self._whole(self.ids)

    def _whole(self, ids: Tensor) -> Tensor:
        return self._forward(ids, use_cache=False).logits[:, -1]

    def _forward(self, ids: Tensor, **options: Any) -> Any:
        if "logits_to_keep" in self.arguments:
            options["logits_to_keep"] = 1
        return self.lm(input_ids=ids, **options)


class ModelCache(Uncached):
    """Uses the model's own cache, whatever state its layers keep. The prefill's is copied for each row."""

    description = "the model's own cache, one prompt at a time"
    cache: Any

    def __init__(self, lm: Any, capacity: Capacity) -> None:
        super().__init__(lm, capacity)
        self.rope_switch = rope_switch(lm.config)

    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        logits = super().prefill(prompts)
        self.prompt_cache = self.cache
        return logits

    def _begin(self, rows: int) -> None:
        super()._begin(rows)
        self.cache = copy.deepcopy(self.prompt_cache)
        self.cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=self.device))

    def _keep(self, rows: Tensor) -> None:
        super()._keep(rows)
        self.cache.reorder_cache(rows)

    @property
    def _cache_name(self) -> str:
        """It depends on the architecture, and on the version of transformers."""
        return next((name for name in ("cache_params", "cache") if name in self.arguments), "past_key_values")

    def _next(self) -> Tensor:
        position = self.ids.shape[1] - 1
        if position == self.rope_switch:  # every cached key is out of date
            return self._whole(self.ids)
        options = {self._cache_name: self.cache}
        if "position_ids" in self.arguments:
            options["position_ids"] = torch.full_like(self.ids[:, -1:], position)
        return self._cached(self.ids[:, -1:], **options)

    def _whole(self, ids: Tensor) -> Tensor:
        return self._cached(ids)

    def _cached(self, ids: Tensor, **options: Any) -> Tensor:
        output = self._forward(ids, use_cache=True, **options)
        self.cache = output[self._cache_name]
        return output.logits[:, -1]
