"""The KV cache of `SharedPromptDecoder`, and the indices by which a decode step finds its keys in it.

Each layer's cache is one flat run of tokens, divided into fixed-size slots:

    prompt slot 0 | prompt slot 1 | ... | completion slot 0 | completion slot 1 | ... | scratch slot

A prompt is stored once, however many completions it has. A row of a decode step is one completion in flight.
An episode is one completion: its slot holds its turns and the observations between them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from rollout.interface import Request
from sharding import upload


@dataclass(frozen=True)
class CacheCapacity:
    """The size of the built-in Rollout's KV cache: the most that one call of `generate` has in flight.

    Attributes:
        rows: The number of completion slots, which is the most completions that are decoded at once.
        prompts: The number of prompt slots.
        group_size: The most completions of one prompt that are decoded at once.
        prompt_tokens: The length of a prompt slot.
        completion_tokens: The length of a completion slot.
    """

    rows: int
    prompts: int
    group_size: int
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, requests: int, group_size: int, prompt_tokens: int, completion_tokens: int, rows: int) -> CacheCapacity:
        """The capacity for a number of requests, from upper bounds on their size.

        Args:
            requests: The number of requests.
            group_size: The most completions in a request.
            prompt_tokens: The most tokens in a prompt.
            completion_tokens: The most tokens in a completion.
            rows: The most completions to decode at once.
        """
        rows = min(rows, requests * group_size)
        # A prompt keeps its slot until its longest sample ends, so more prompts are in flight than full groups fit.
        full_groups = math.ceil(rows / group_size)
        prompts = min(requests, rows, max(16, 4 * full_groups))
        return cls(rows, prompts, min(group_size, rows), prompt_tokens, completion_tokens)

    @classmethod
    def for_requests(cls, requests: Sequence[Request], rows: int) -> CacheCapacity:
        """The capacity for `requests`, if at most `rows` completions are decoded at once."""
        group_sizes = [len(request.seeds) for request in requests]
        return cls.of(
            requests=len(requests),
            group_size=max(group_sizes),
            prompt_tokens=max(len(request.prompt_ids) for request in requests),
            completion_tokens=max(request.max_tokens for request in requests),
            rows=min(rows, sum(group_sizes)),
        )

    @property
    def tokens(self) -> int:
        """The cache's length in tokens: all prompt and completion slots, and a scratch slot for padding rows."""
        return self.row_start(self.rows + 1)

    def prompt_start(self, slot: int) -> int:
        """The index in the cache at which the prompt slot `slot` starts."""
        return slot * self.prompt_tokens

    def row_start(self, slot: int) -> int:
        """The index in the cache at which the completion slot `slot` starts."""
        return self.prompts * self.prompt_tokens + slot * self.completion_tokens


@dataclass
class CacheSlot:
    """Where one completion in flight is in the KV cache.

    Attributes:
        prompt_slot: The number of its prompt's slot.
        prompt_length: The number of tokens in that prompt.
        index: The number of its own completion slot.
        length: How many of its tokens are in that slot.
    """

    prompt_slot: int
    prompt_length: int
    index: int
    length: int = 0


class KVCache:
    """Each layer's keys and values, as [capacity.tokens, key heads, dim]. Unwritten entries hold garbage."""

    def __init__(self, capacity: CacheCapacity) -> None:
        self.capacity = capacity
        self._layers: list[tuple[Tensor, Tensor]] = []

    def write(self, layer: int, indices: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store `key` and `value`, [tokens, key heads, dim], at `indices`. Returns the layer's full keys and values."""
        if layer == len(self._layers):  # its first write, which shows its shape and dtype
            keys = key.new_empty(self.capacity.tokens, *key.shape[1:])
            values = value.new_empty(self.capacity.tokens, *value.shape[1:])
            self._layers.append((keys, values))
        keys, values = self._layers[layer]
        return keys.index_copy_(0, indices, key), values.index_copy_(0, indices, value)


class DecodeBatch:
    """The inputs of a decode step with `size` rows, in tensors that keep their address, as a CUDA graph needs.

    The rows of one prompt are next to each other, and form a group. If there are fewer slots than rows, the remaining
    rows are padding: they write to the scratch slot, and their results are ignored.
    """

    def __init__(self, capacity: CacheCapacity, size: int, device: torch.device) -> None:
        self.capacity = capacity
        self.size = size
        self.slots: Sequence[CacheSlot] = ()
        self.groups: list[list[CacheSlot]] = []  # the slots, by prompt
        self.completion_width = capacity.completion_tokens  # an upper bound on the completions' lengths in this step
        self.uses_completion_width = False  # set by a kernel whose shapes depend on that width
        self.tokens = torch.zeros(size, dtype=torch.long, device=device)

        # The tensors below are views of these two tables, so that two copies from the host update all of them.
        self._row_table = torch.zeros(7, size, dtype=torch.long, device=device)
        self._group_table = torch.zeros(3, min(size, capacity.prompts), dtype=torch.long, device=device)
        # Each is [rows]. A start is an index in the cache.
        self.completion_starts = self._row_table[0]
        self.completion_lengths = self._row_table[1]  # before this step's token
        self.prompt_starts = self._row_table[2]
        self.prompt_lengths = self._row_table[3]
        self.group_indices = self._row_table[4]
        self.indices_in_group = self._row_table[5]
        self.is_real = self._row_table[6]  # 0 for a padding row, and otherwise 1
        # Each is [groups]. The groups after the real ones have no rows.
        self.group_prompt_starts = self._group_table[0]
        self.group_prompt_lengths = self._group_table[1]
        self.group_ends = self._group_table[2]  # the row after the group's last

    @property
    def group_size(self) -> int:
        """The most rows in a group."""
        return min(self.size, self.capacity.group_size)

    def set_slots(self, slots: Sequence[CacheSlot]) -> None:
        """Make the sequences in `slots` the batch's rows, and update the tensors in place."""
        self.slots = slots
        self.groups = [list(group) for _, group in groupby(slots, lambda slot: slot.prompt_slot)]

        # The entries' values are in the order of the views in `__init__`.
        row_entries = []
        group_entries = []
        for group_index, group in enumerate(self.groups):
            prompt_start = self.capacity.prompt_start(group[0].prompt_slot)
            prompt_length = group[0].prompt_length
            for index_in_group, slot in enumerate(group):
                start = self.capacity.row_start(slot.index)
                row_entries.append((start, slot.length, prompt_start, prompt_length, group_index, index_in_group, 1))
            group_entries.append((prompt_start, prompt_length, len(row_entries)))

        scratch_start = self.capacity.row_start(self.capacity.rows)
        padding_row = (scratch_start, 0, 0, 0, 0, self.group_size, 0)
        empty_group = (0, 0, len(slots))
        row_entries += [padding_row] * (self.size - len(row_entries))
        group_entries += [empty_group] * (self._group_table.shape[1] - len(group_entries))
        self._row_table.copy_(upload(row_entries, self.tokens.device).T)
        self._group_table.copy_(upload(group_entries, self.tokens.device).T)
