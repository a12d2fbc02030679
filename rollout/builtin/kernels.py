"""Attention for a decode step. A prompt's keys are read once for all of its rows, and scores are float32.

A kernel takes the query as [rows, key heads, query heads for each, dim] and returns the same shape. Keys and values
are a layer's whole cache. `padded` is what the others have to agree with.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor

from rollout import flash
from rollout.attention import Reach, Scoring, Unsupported
from rollout.builtin.cache import DecodeBatch
from rollout.probe import relative_error

Kernel = Callable[[DecodeBatch, Tensor, Tensor, Tensor, Reach, Scoring], Tensor]


def for_device(device: torch.device) -> Kernel:
    return varlen if device.type == "cuda" else sliced


class _Span(NamedTuple):
    """Slots of the cache, read to one width."""

    places: Tensor  # [slots, width]
    unwritten: Tensor  # [slots, width, 1, 1]

    def read(self, cache: Tensor) -> Tensor:
        return cache[self.places].masked_fill_(self.unwritten, 0)  # a mask would not hide a stale NaN


def _padding(batch: DecodeBatch, reach: Reach) -> tuple[_Span, _Span, Tensor]:
    """The prompts' spans, the rows' own, and the keys that a row may not see: [rows, 1, 1, both widths]."""
    device = batch.tokens.device
    in_prompt = torch.arange(batch.capacity.prompt_tokens, device=device)
    in_own = torch.arange(batch.own_width, device=device)
    here = (batch.prompt_lengths + batch.own_lengths)[:, None]
    prompt_written = in_prompt < batch.group_prompt_lengths[:, None]
    own_written = in_own <= batch.own_lengths[:, None]
    prompt_allowed = (in_prompt < batch.prompt_lengths[:, None]) & reach.allowed(here, in_prompt)
    own_allowed = own_written & reach.allowed(here, batch.prompt_lengths[:, None] + in_own)
    return (
        _Span(batch.group_prompt_starts[:, None] + in_prompt, ~prompt_written[..., None, None]),
        _Span(batch.own_starts[:, None] + in_own, ~own_written[..., None, None]),
        ~torch.cat([prompt_allowed, own_allowed], dim=-1)[:, None, None],
    )


def padded(batch: DecodeBatch, query: Tensor, keys: Tensor, values: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """The plain kernel, for any device, dtype and rule. It pads rows to the longest one, and prompts too."""
    batch.reads_padding = True
    if "padding" not in reach.masks:
        reach.masks["padding"] = _padding(batch, reach)
    prompts, own, hidden = reach.masks["padding"]

    def with_prompts(x: Tensor, cache: Tensor, pattern: str) -> Tensor:
        """One matmul for each prompt, over all of its rows."""
        shared = prompts.read(cache).to(x.dtype)
        grouped = x.new_zeros(len(shared), batch.group_size + 1, *x.shape[1:])  # the last place is for padding rows
        grouped[batch.group_indices, batch.places_in_group] = x
        return einsum(grouped, shared, pattern)[batch.group_indices, batch.places_in_group]

    with torch.autocast(query.device.type, enabled=False):
        query = query.float()
        on_prompt = with_prompts(query, keys, "p s h r d, p t h d -> p s h r t")
        on_own = einsum(query, own.read(keys).float(), "b h r d, b t h d -> b h r t")
        scores = scoring(torch.cat([on_prompt, on_own], dim=-1)).masked_fill(hidden, -torch.inf)
        widths = [batch.capacity.prompt_tokens, batch.own_width]
        on_prompt, on_own = scores.softmax(-1).to(values.dtype).split(widths, dim=-1)
        from_own = einsum(on_own, own.read(values), "b h r t, b t h d -> b h r d")
        return from_own + with_prompts(on_prompt, values, "p s h r t, p t h d -> p s h r d")


def _merge(first: Tensor, first_logsumexp: Tensor, second: Tensor, second_logsumexp: Tensor) -> Tensor:
    """Attention over two sets of keys, from that over each."""
    second_share = (second_logsumexp - first_logsumexp).sigmoid()
    return first.lerp(second, second_share[..., None].to(first.dtype))


def _longest(batch: DecodeBatch) -> int:
    return batch.capacity.prompt_tokens + batch.capacity.completion_tokens


def sliced(batch: DecodeBatch, query: Tensor, keys: Tensor, values: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """For a CPU. One fused call for each prompt, and one for each run of rows of one length, on views of the cache."""
    if scoring.softcap or not reach.is_causal_within(_longest(batch)):
        return padded(batch, query, keys, values, reach, scoring)
    capacity = batch.capacity

    def attend(query: Tensor, start: int, length: int) -> tuple[Tensor, Tensor]:
        """For query [n, key heads, queries, dim], over n slots of the cache from `start`."""
        _, heads, dim = keys.shape
        shape = (len(query), heads, length, dim)
        strides = (capacity.completion_tokens * heads * dim, dim, heads * dim, 1)
        key, value = (cache.as_strided(shape, strides, start * heads * dim) for cache in (keys, values))
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scoring.scale)

    on_prompts = []
    for group, queries in zip(batch.groups, query.split([len(group) for group in batch.groups]), strict=True):
        folded = queries.transpose(0, 1).flatten(1, 2)[None]  # [1, key heads, rows x query heads for each, dim]
        results = attend(folded, capacity.prompt_start(group[0].prompt_slot), group[0].prompt_length)
        on_prompts.append([x[0].unflatten(1, (len(group), -1)).transpose(0, 1) for x in results])
    if "runs" not in reach.masks:
        reach.masks["runs"] = list(_runs(batch))
    on_own = [attend(query[rows], start, length) for rows, start, length in reach.masks["runs"]]
    from_own, own_logsumexp = (torch.cat(parts) for parts in zip(*on_own, strict=True))
    from_prompt, prompt_logsumexp = (torch.cat(parts) for parts in zip(*on_prompts, strict=True))
    return _merge(from_own, own_logsumexp, from_prompt, prompt_logsumexp)


def _runs(batch: DecodeBatch) -> Iterator[tuple[slice, int, int]]:
    """Rows that have one length and consecutive slots, with the first one's start in the cache and that length."""
    seats = batch.seats
    first = 0
    for index, seat in enumerate(seats, 1):
        if index == len(seats) or (seats[index].slot, seats[index].length) != (seat.slot + 1, seat.length):
            yield slice(first, index), batch.capacity.row_start(seats[first].slot), seat.length + 1
            first = index


def varlen(batch: DecodeBatch, query: Tensor, keys: Tensor, values: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """For a GPU. One FlashAttention call reads each row's own keys and each prompt's, and nothing else."""
    if not flash.takes(query, values, reach, scoring):
        return padded(batch, query, keys, values, reach, scoring)
    rows, _, repeats, _ = query.shape
    window = None if reach.is_causal_within(_longest(batch)) else reach.window
    if "sequences" not in reach.masks:
        reach.masks["sequences"] = _sequences(batch, repeats, window)
    sequences, key_counts = reach.masks["sequences"]
    # The query heads of a key head become queries, so that a key is loaded once for all of them.
    twice = rearrange(query.expand(2, *query.shape), "two b h r d -> (two b r) h d").contiguous()
    result = flash.forward(twice, keys, values, sequences, scoring.scale, causal=False, key_counts=key_counts)
    from_own, from_prompt = rearrange(result.output, "(two b r) h d -> two b h r d", two=2, b=rows)
    own_logsumexp, prompt_logsumexp = rearrange(result.logsumexp, "h (two b r) -> two b h r", two=2, b=rows)
    if window:  # which may have left the prompt behind. For no keys the kernel gives +inf
        prompt_logsumexp = prompt_logsumexp.masked_fill((key_counts[rows:] == 0)[:, None, None], -torch.inf)
    return _merge(from_own, own_logsumexp, from_prompt, prompt_logsumexp)


def _sequences(batch: DecodeBatch, repeats: int, window: int | None) -> tuple[flash.Sequences, Tensor]:
    """First a sequence for each row's own keys, then one for each prompt. Also each sequence's number of keys."""
    own_ends = torch.arange(batch.size + 1, device=batch.tokens.device)  # with a 0 in front
    own_starts = batch.own_starts
    own_counts = batch.own_lengths + 1
    prompt_ends = batch.group_ends
    prompt_starts = batch.group_prompt_starts
    prompt_counts = batch.group_prompt_lengths
    if window:  # each row sees another part of its prompt
        unseen = (batch.prompt_lengths + own_counts - window).clamp(min=0)
        unseen_of_prompt = unseen.minimum(batch.prompt_lengths)
        prompt_ends = own_ends[1:]
        prompt_starts = batch.prompt_starts + unseen_of_prompt
        prompt_counts = batch.prompt_lengths - unseen_of_prompt
        own_starts = own_starts + unseen - unseen_of_prompt
        own_counts = own_counts - unseen + unseen_of_prompt
    sequences = flash.Sequences(
        query_starts=(torch.cat([own_ends, batch.size + prompt_ends]) * repeats).int(),
        key_starts=torch.cat([own_starts, prompt_starts, own_ends.new_full((1,), batch.capacity.tokens)]).int(),
        most_queries=batch.group_size * repeats,
        most_keys=max(batch.capacity.prompt_tokens, batch.capacity.completion_tokens),
    )
    return sequences, torch.cat([own_counts, prompt_counts]).int()


def checked(kernel: Kernel) -> Kernel:
    """A kernel that raises unless `kernel` gives the output of `padded`."""

    def attend(
        batch: DecodeBatch, query: Tensor, keys: Tensor, values: Tensor, reach: Reach, scoring: Scoring
    ) -> Tensor:
        live = len(batch.seats)
        expected = padded(batch, query, keys, values, reach, scoring)
        error = relative_error(kernel(batch, query, keys, values, reach, scoring)[:live], expected[:live])
        if not error <= (1e-3 if values.dtype == torch.float32 else 0.05):
            raise Unsupported(f"its output was off by {error:.1g}")
        return expected

    return attend
