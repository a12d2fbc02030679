"""The fast decoder: a prompt's keys and values are held once, and rows come and go between any two steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from rollout import attention
from rollout.attention import Reach, Scoring
from rollout.builtin import graphs, kernels
from rollout.builtin.cache import Capacity, DecodeBatch, KVCache, Seat
from rollout.builtin.decoders import Decoder
from rollout.groups import Group
from rollout.logprobs import packed
from rollout.logprobs.packed import Packed
from sharding.launch.transfers import upload


class _Prefill(Packed):
    """Packed prompts, whose keys and values go into their slots."""

    def __init__(
        self, prompts: dict[int, list[int]], cache: KVCache, device: torch.device, kernel: packed.Kernel
    ) -> None:
        super().__init__([Group(prompt) for prompt in prompts.values()], device, kernel)
        self._cache = cache
        self._layers = count()
        places = [cache.capacity.prompt_start(slot) + torch.arange(len(prompt)) for slot, prompt in prompts.items()]
        self._places = upload(torch.cat(places), device)
        self._sources = self.places_of_texts(self.prompts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        by_prompt = [x[0].transpose(0, 1).index_select(0, self._sources) for x in (key, value)]
        self._cache.write(next(self._layers), self._places, *by_prompt)
        return super().attend(query, key, value, reach, scoring)


class _Step:
    """The layout of one decode step: the rows' new tokens side by side, as one packed row."""

    def __init__(self, batch: DecodeBatch, cache: KVCache, kernel: kernels.Kernel) -> None:
        self._batch = batch
        self._cache = cache
        self._kernel = kernel
        self._layers = count()
        self._places = batch.own_starts + batch.own_lengths

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))  # [rows, heads, dim]
        keys, values = self._cache.write(next(self._layers), self._places, key, value)
        query = query.unflatten(1, (key.shape[1], -1)).contiguous()
        return self._kernel(self._batch, query, keys, values, reach, scoring).flatten(1, 2)[None]


class SharedPrompt(Decoder):
    """For models whose attention goes through `rollout.attention`."""

    description = "continuous batching and one cache for each prompt"
    continuous = True

    def __init__(
        self,
        lm: Any,
        capacity: Capacity,
        prefill_kernel: packed.Kernel = packed.by_segment,
        kernel: kernels.Kernel = kernels.padded,
        use_graphs: bool = False,
    ) -> None:
        super().__init__(lm, capacity)
        self.max_stride = graphs.MAX_STRIDE if use_graphs else 1
        self._prefill_kernel = prefill_kernel
        self._kernel = kernel
        self._cache = KVCache(capacity)
        self._recorder = graphs.Recorder() if use_graphs else None
        self._batches: dict[int, DecodeBatch] = {}  # by their size
        self._graphs: dict[tuple[int, int], Callable[[], Tensor]] = {}  # by the batch's size and width

    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        row = _Prefill(prompts, self._cache, self.device, self._prefill_kernel)
        ends = upload([prompt.stop - 1 for prompt in row.prompts], self.device)
        return row.forward(self.lm, logits_to_keep=ends).logits[0]

    def seat(self, seats: Sequence[Seat]) -> None:
        size = min(graphs.bucket(len(seats)), self.capacity.rows) if self._recorder else len(seats)
        if size not in self._batches:
            self._batches[size] = DecodeBatch(self.capacity, size, self.device)
        self._batch = self._batches[size]
        self._batch.seat(seats)

    def advance(self, tokens: Tensor) -> Tensor:
        batch = self._batch
        batch.tokens[: len(tokens)] = tokens
        batch.own_width = self._own_width()
        logits = self._replay(self._recorder) if self._recorder else _forward(self.lm, batch, self._cache, self._kernel)
        batch.own_lengths += batch.is_live
        for seat in batch.seats:
            seat.length += 1
        return logits[: len(tokens)]

    def _own_width(self) -> int:
        """How far the padded kernel reads each row's slot. With graphs it doubles, as each width needs its own."""
        width = 1 + max(seat.length for seat in self._batch.seats)
        if self._recorder:
            width = max(256, 1 << (width - 1).bit_length())
        return min(width, self.capacity.completion_tokens)

    def _replay(self, recorder: graphs.Recorder) -> Tensor:
        if self._graph_key() not in self._graphs:
            graph = recorder.record(partial(_forward, self.lm, self._batch, self._cache, self._kernel))
            self._graphs[self._graph_key()] = graph  # the recording has shown whether the width matters
        return self._graphs[self._graph_key()]()

    def _graph_key(self) -> tuple[int, int]:
        return self._batch.size, self._batch.own_width if self._batch.reads_padding else 0


def _forward(lm: Any, batch: DecodeBatch, cache: KVCache, kernel: kernels.Kernel) -> Tensor:
    """The logits [batch.size, vocabulary]. It may be repeated, as it changes no length."""
    positions = batch.prompt_lengths + batch.own_lengths
    return attention.forward(lm, _Step(batch, cache, kernel), batch.tokens, positions).logits[0]
