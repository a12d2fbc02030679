"""The KV cache of the fast decoder, and where each row of a decode step finds its keys in it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

from rollout.base import Request
from sharding.launch.transfers import upload


@dataclass(frozen=True)
class Capacity:
    """The most that one call of `generate` has in flight."""

    rows: int  # completions
    prompts: int
    group_size: int  # rows of one prompt
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, requests: int, group_size: int, prompt_tokens: int, completion_tokens: int, rows: int) -> Capacity:
        """For so many requests of at most this size, with at most `rows` completions in flight."""
        rows = min(rows, requests * group_size)
        # A prompt stays until its longest sample ends, so more are alive than the rows' number of whole groups.
        prompts = min(requests, rows, max(16, 4 * math.ceil(rows / group_size)))
        return cls(rows, prompts, min(group_size, rows), prompt_tokens, completion_tokens)

    @classmethod
    def for_requests(cls, requests: Sequence[Request], rows: int) -> Capacity:
        sizes = [len(request.seeds) for request in requests]
        return cls.of(
            requests=len(requests),
            group_size=max(sizes),
            prompt_tokens=max(len(request.prompt_ids) for request in requests),
            completion_tokens=max(request.max_tokens for request in requests),
            rows=min(rows, sum(sizes)),
        )

    @property
    def tokens(self) -> int:
        """The cache's length: a slot for each prompt, one for each row, and a scratch slot for padding rows."""
        return self.row_start(self.rows + 1)

    def prompt_start(self, slot: int) -> int:
        return slot * self.prompt_tokens

    def row_start(self, slot: int) -> int:
        return self.prompts * self.prompt_tokens + slot * self.completion_tokens


@dataclass
class Seat:
    """Where a completion in flight is held."""

    prompt_slot: int
    prompt_length: int
    slot: int
    length: int = 0  # its own tokens in the cache


class KVCache:
    """For each layer, keys and values of [capacity.tokens, key heads, dim]. What was never written is garbage."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._layers: list[tuple[Tensor, Tensor]] = []

    def write(self, layer: int, places: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store [tokens, key heads, dim] each, and return all of the layer's keys and values."""
        if layer == len(self._layers):
            size = self.capacity.tokens
            self._layers.append((key.new_empty(size, *key.shape[1:]), value.new_empty(size, *value.shape[1:])))
        keys, values = self._layers[layer]
        return keys.index_copy_(0, places, key), values.index_copy_(0, places, value)


class DecodeBatch:
    """The rows of a decode step, in tensors that keep their address, as a CUDA graph needs.

    A prompt's rows are next to each other. Rows past the seats are padding: they write to the scratch slot, and their
    results mean nothing.
    """

    def __init__(self, capacity: Capacity, size: int, device: torch.device) -> None:
        self.capacity = capacity
        self.size = size
        self.seats: Sequence[Seat] = ()
        self.groups: list[list[Seat]] = []  # the seats by prompt
        self.own_width = capacity.completion_tokens  # no row has more tokens of its own
        self.reads_padding = False  # a kernel has used that width
        self.tokens = torch.zeros(size, dtype=torch.long, device=device)
        self._rows = torch.zeros(7, size, dtype=torch.long, device=device)
        self._groups = torch.zeros(3, min(size, capacity.prompts), dtype=torch.long, device=device)
        # Each is [rows].
        self.own_starts = self._rows[0]
        self.own_lengths = self._rows[1]  # before this step's token
        self.prompt_starts = self._rows[2]
        self.prompt_lengths = self._rows[3]
        self.group_indices = self._rows[4]
        self.places_in_group = self._rows[5]
        self.is_live = self._rows[6]
        # Each is [groups]. Those past the live ones have no rows.
        self.group_prompt_starts = self._groups[0]
        self.group_prompt_lengths = self._groups[1]
        self.group_ends = self._groups[2]  # the row after its last

    @property
    def group_size(self) -> int:
        return min(self.size, self.capacity.group_size)

    def seat(self, seats: Sequence[Seat]) -> None:
        capacity = self.capacity
        self.seats = seats
        self.groups = [list(group) for _, group in groupby(seats, lambda seat: seat.prompt_slot)]
        rows = []
        for index, group in enumerate(self.groups):
            prompt = (capacity.prompt_start(group[0].prompt_slot), group[0].prompt_length)
            for place, seat in enumerate(group):
                rows.append((capacity.row_start(seat.slot), seat.length, *prompt, index, place, 1))
        padding_row = (capacity.row_start(capacity.rows), 0, 0, 0, 0, self.group_size, 0)
        rows += [padding_row] * (self.size - len(rows))
        groups = [
            (capacity.prompt_start(group[0].prompt_slot), group[0].prompt_length, end)
            for group, end in zip(self.groups, accumulate(map(len, self.groups)), strict=True)
        ]
        groups += [(0, 0, len(seats))] * (self._groups.shape[1] - len(groups))
        self._rows.copy_(upload(rows, self.tokens.device).T)
        self._groups.copy_(upload(groups, self.tokens.device).T)
