"""The Decoder interface, and the two decoders that leave a model's attention alone."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.logprobs.choice import rope_switch


class Decoder(ABC):
    """Prefills its prompts when it is made, then continues them one token at a time, as often as asked."""

    description: ClassVar[str]
    many_prompts: ClassVar[bool] = False  # without padding, only our own attention can mix lengths in a batch
    stride: ClassVar[int] = 1  # tokens between two looks at which rows have ended, as each look waits for the device

    @abstractmethod
    def __init__(self, lm: Any, prompts: Sequence[list[int]], token_budget: int) -> None: ...

    @abstractmethod
    def begin(self, owners: list[int], max_tokens: int) -> Tensor:
        """Start a row on each of the prompts that `owners` lists. Returns their logits [rows, vocabulary]."""

    @abstractmethod
    def keep(self, rows: Tensor) -> None:
        """Drop all rows but these."""

    @abstractmethod
    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each row. Returns the next logits."""


class Uncached(Decoder):
    """Runs the whole text for every token, which suits any model."""

    description = "no cache, which is slow"

    def __init__(self, lm: Any, prompts: Sequence[list[int]], token_budget: int) -> None:
        self.lm = lm
        self.arguments = inspect.signature(lm.forward).parameters
        self.prompt = torch.tensor(prompts, device=lm.device)  # [1, prompt]
        self.first_logits = self._whole(self.prompt)

    def begin(self, owners: list[int], max_tokens: int) -> Tensor:
        self.ids = self.prompt[owners]  # [rows, tokens so far]
        return self.first_logits[owners]

    def keep(self, rows: Tensor) -> None:
        self.ids = self.ids[rows]

    def advance(self, tokens: Tensor) -> Tensor:
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        return self._next()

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

    def __init__(self, lm: Any, prompts: Sequence[list[int]], token_budget: int) -> None:
        super().__init__(lm, prompts, token_budget)
        self.prompt_cache = self.cache
        self.rope_switch = rope_switch(lm.config)

    def begin(self, owners: list[int], max_tokens: int) -> Tensor:
        self.cache = copy.deepcopy(self.prompt_cache)
        self.cache.reorder_cache(torch.tensor(owners, device=self.lm.device))
        return super().begin(owners, max_tokens)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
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
