"""The attention kernels for a decode step: `sliced` for a CPU, `split_keys` and `varlen` for a GPU, and `padded`.

Each row of the batch is one sequence's new token. It attends to its prompt and to its completion so far, which have
separate slots in the KV cache. Every kernel reads a prompt's keys once for all rows that share it, and computes scores
in float32. The fast kernels have to agree with `padded`, which is the fallback.

In einops patterns, b is the rows, p the prompts, s a prompt's rows, h the key heads, r the query heads that share a key
head, t the keys' tokens, and d the head dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from torch import Tensor

from rollout import flash_attention
from rollout.attention_hook import AttentionMaskSpec, AttentionScaling, FastPathUnsupported
from rollout.engines.torch.kv_cache import DecodeBatch
from rollout.fast_path_checks import relative_error

# One layer's attention in a decode step. It takes the query as [rows, key heads, query heads per key head, dim], and
# returns that shape. Keys and values are the layer's full KV cache, [cache tokens, key heads, dim].
DecodeKernel = Callable[[DecodeBatch, Tensor, Tensor, Tensor, AttentionMaskSpec, AttentionScaling], Tensor]


def decode_kernels_for(device: torch.device) -> list[DecodeKernel]:
    """The fast kernels for `device`, fastest first."""
    return [split_keys, varlen] if device.type == "cuda" else [sliced]


class _PaddedSlots(NamedTuple):
    """Some slots of the KV cache, all read to the same width."""

    indices: Tensor  # [slots, width], into the cache
    is_unwritten: Tensor  # [slots, width, 1, 1]

    def read(self, cache: Tensor) -> Tensor:
        """A copy of the slots, [slots, width, key heads, dim], with zeros for padding."""
        return cache[self.indices].masked_fill_(self.is_unwritten, 0)  # an attention mask would not hide a stale NaN


def _plan_padding(batch: DecodeBatch, mask_spec: AttentionMaskSpec) -> tuple[_PaddedSlots, _PaddedSlots, Tensor]:
    """The prompts' slots, the completions' slots, and the keys that each row may not see: [rows, 1, 1, both widths]."""
    device = batch.tokens.device
    prompt_offsets = torch.arange(batch.capacity.prompt_tokens, device=device)
    completion_offsets = torch.arange(batch.completion_width, device=device)
    prompt_lengths = batch.prompt_lengths[:, None]  # [rows, 1]
    query_positions = (batch.prompt_lengths + batch.completion_lengths)[:, None]

    prompt_written = prompt_offsets < batch.group_prompt_lengths[:, None]  # [prompts, width]
    completion_written = completion_offsets <= batch.completion_lengths[:, None]  # [rows, width], with the new token
    prompt_allowed = (prompt_offsets < prompt_lengths) & mask_spec.allowed(query_positions, prompt_offsets)
    completion_allowed = completion_written & mask_spec.allowed(query_positions, prompt_lengths + completion_offsets)

    prompts = _PaddedSlots(batch.group_prompt_starts[:, None] + prompt_offsets, ~prompt_written[..., None, None])
    completions = _PaddedSlots(
        batch.completion_starts[:, None] + completion_offsets, ~completion_written[..., None, None]
    )
    is_masked = ~torch.cat([prompt_allowed, completion_allowed], dim=-1)[:, None, None]
    return prompts, completions, is_masked


def padded(
    batch: DecodeBatch,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The fallback kernel, for any device, dtype and mask. It pads prompts and completions to the longest of each."""
    batch.uses_completion_width = True
    if "padding" not in mask_spec.cache:
        mask_spec.cache["padding"] = _plan_padding(batch, mask_spec)
    prompts, completions, is_masked = mask_spec.cache["padding"]

    def matmul_with_prompts(rows: Tensor, cache: Tensor, pattern: str) -> Tensor:
        """Multiply each row by its prompt's keys or values, with one matmul for all rows of a prompt."""
        prompt_states = prompts.read(cache).to(rows.dtype)
        # Padding rows all go to an extra place at the end of the first group.
        by_prompt = rows.new_zeros(len(prompt_states), batch.group_size + 1, *rows.shape[1:])
        by_prompt[batch.group_indices, batch.indices_in_group] = rows
        return einsum(by_prompt, prompt_states, pattern)[batch.group_indices, batch.indices_in_group]

    def masked_scores(query: Tensor) -> Tensor:
        """[rows, key heads, query heads per key head, both widths]"""
        prompt_dots = matmul_with_prompts(query, keys, "p s h r d, p t h d -> p s h r t")
        completion_dots = einsum(query, completions.read(keys).float(), "b h r d, b t h d -> b h r t")
        return scaling(torch.cat([prompt_dots, completion_dots], dim=-1)).masked_fill(is_masked, -torch.inf)

    with torch.autocast(query.device.type, enabled=False):
        probs = masked_scores(query.float()).softmax(-1).to(values.dtype)
        prompt_probs, completion_probs = probs.split([batch.capacity.prompt_tokens, batch.completion_width], dim=-1)
        completion_output = einsum(completion_probs, completions.read(values), "b h r t, b t h d -> b h r d")
        prompt_output = matmul_with_prompts(prompt_probs, values, "p s h r t, p t h d -> p s h r d")
        return completion_output + prompt_output


def _merge(first: Tensor, first_logsumexp: Tensor, second: Tensor, second_logsumexp: Tensor) -> Tensor:
    """The attention output over two sets of keys, from the output and the log-sum-exp over each."""
    second_weight = (second_logsumexp - first_logsumexp).sigmoid()
    return first.lerp(second, second_weight[..., None].to(first.dtype))


def _max_sequence_length(batch: DecodeBatch) -> int:
    return batch.capacity.prompt_tokens + batch.capacity.completion_tokens


def sliced(
    batch: DecodeBatch,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The CPU's kernel, which reads views of the KV cache without copying or padding them.

    It makes one fused attention call for each prompt, and one for each run of completions that have the same length.
    """
    if scaling.softcap or not mask_spec.is_causal_within(_max_sequence_length(batch)):
        return padded(batch, query, keys, values, mask_spec, scaling)
    capacity = batch.capacity

    def attend(queries: Tensor, start: int, length: int) -> tuple[Tensor, Tensor]:
        """Output and log-sum-exp of [n, key heads, queries, dim] over `length` tokens of n slots from `start`."""
        _, heads, dim = keys.shape
        token_stride = heads * dim
        shape = (len(queries), heads, length, dim)
        strides = (capacity.completion_tokens * token_stride, dim, token_stride, 1)
        key = keys.as_strided(shape, strides, start * token_stride)
        value = values.as_strided(shape, strides, start * token_stride)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(queries, key, value, scale=scaling.scale)

    prompt_outputs = []
    prompt_logsumexps = []
    group_queries = query.split([len(group) for group in batch.groups])
    for group, queries in zip(batch.groups, group_queries, strict=True):
        # All rows of a prompt become the queries of one sequence: [1, key heads, rows * query heads per key head, dim].
        folded = queries.transpose(0, 1).flatten(1, 2)[None]
        output, logsumexp = attend(folded, capacity.prompt_start(group[0].prompt_slot), group[0].prompt_length)
        prompt_outputs.append(output[0].unflatten(1, (len(group), -1)).transpose(0, 1))
        prompt_logsumexps.append(logsumexp[0].unflatten(1, (len(group), -1)).transpose(0, 1))

    if "runs" not in mask_spec.cache:
        mask_spec.cache["runs"] = list(_equal_length_runs(batch))
    completion_outputs = []
    completion_logsumexps = []
    for rows, start, length in mask_spec.cache["runs"]:
        output, logsumexp = attend(query[rows], start, length)
        completion_outputs.append(output)
        completion_logsumexps.append(logsumexp)

    return _merge(
        torch.cat(completion_outputs),
        torch.cat(completion_logsumexps),
        torch.cat(prompt_outputs),
        torch.cat(prompt_logsumexps),
    )


def _equal_length_runs(batch: DecodeBatch) -> Iterator[tuple[slice, int, int]]:
    """Runs of rows that have consecutive slots and the same length, so that one strided view holds their keys.

    A run is its rows, the start of its first slot in the cache, and its number of keys, which includes the new token.
    """
    slots = batch.slots
    first = 0
    for stop, slot in enumerate(slots, 1):
        next_row_joins = stop < len(slots) and slots[stop].index == slot.index + 1 and slots[stop].length == slot.length
        if not next_row_joins:
            yield slice(first, stop), batch.capacity.row_start(slots[first].index), slot.length + 1
            first = stop


def split_keys(
    batch: DecodeBatch,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The GPU's fastest kernel, `flash_decoding`. It needs Triton, and leaves sliding windows to `varlen`."""
    from rollout.engines.torch import flash_decoding

    # Also a window that is not reached, so that the start-up check, whose sequences are short, covers `varlen`.
    if keys.shape != values.shape or not mask_spec.is_causal:
        return varlen(batch, query, keys, values, mask_spec, scaling)
    return flash_decoding.attend(batch, query, keys, values, scaling)


def varlen(
    batch: DecodeBatch,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """One variable-length FlashAttention call, which reads no padding.

    Each query is passed twice, to attend to its completion and to its prompt. The two results are then merged.
    """
    if not flash_attention.supports(query, values, mask_spec, scaling):
        return padded(batch, query, keys, values, mask_spec, scaling)
    rows, _, queries_per_row, _ = query.shape
    window = None if mask_spec.is_causal_within(_max_sequence_length(batch)) else mask_spec.window
    if "sequences" not in mask_spec.cache:
        mask_spec.cache["sequences"] = _varlen_sequences(batch, queries_per_row, window)
    sequences, key_counts = mask_spec.cache["sequences"]

    # The query heads that share a key head become separate queries, so that a key is loaded once for all of them.
    doubled_query = rearrange(query.expand(2, *query.shape), "two b h r d -> (two b r) h d").contiguous()
    result = flash_attention.forward(
        doubled_query, keys, values, sequences, scaling.scale, causal=False, key_counts=key_counts
    )
    completion_output, prompt_output = rearrange(result.output, "(two b r) h d -> two b h r d", two=2, b=rows)
    completion_logsumexp, prompt_logsumexp = rearrange(result.logsumexp, "h (two b r) -> two b h r", two=2, b=rows)
    if window:
        # The window may have moved past the prompt. For a sequence without keys, the kernel's log-sum-exp is +inf.
        sees_no_prompt = key_counts[rows:] == 0
        prompt_logsumexp = prompt_logsumexp.masked_fill(sees_no_prompt[:, None, None], -torch.inf)
    return _merge(completion_output, completion_logsumexp, prompt_output, prompt_logsumexp)


def _varlen_sequences(
    batch: DecodeBatch, queries_per_row: int, window: int | None
) -> tuple[flash_attention.VarlenSequences, Tensor]:
    """The sequences of `varlen`'s call, and the number of keys in each.

    There is one for each row's completion, followed by one for each prompt. With a sliding window, each row sees a
    different range of its prompt, so the second half has one for each row too.
    """
    row_boundaries = torch.arange(batch.size + 1, device=batch.tokens.device)
    completion_starts = batch.completion_starts
    completion_counts = batch.completion_lengths + 1
    prompt_row_ends = batch.group_ends
    prompt_starts = batch.group_prompt_starts
    prompt_counts = batch.group_prompt_lengths
    if window:
        skipped = (batch.prompt_lengths + completion_counts - window).clamp(min=0)  # the tokens before the window
        skipped_in_prompt = skipped.minimum(batch.prompt_lengths)
        prompt_row_ends = row_boundaries[1:]
        prompt_starts = batch.prompt_starts + skipped_in_prompt
        prompt_counts = batch.prompt_lengths - skipped_in_prompt
        completion_starts = completion_starts + skipped - skipped_in_prompt
        completion_counts = completion_counts - skipped + skipped_in_prompt

    query_starts = torch.cat([row_boundaries, batch.size + prompt_row_ends]) * queries_per_row
    cache_end = row_boundaries.new_full((1,), batch.capacity.tokens)
    key_starts = torch.cat([completion_starts, prompt_starts, cache_end])
    sequences = flash_attention.VarlenSequences(
        query_starts=query_starts.int(),
        key_starts=key_starts.int(),
        max_queries=batch.group_size * queries_per_row,
        max_keys=max(batch.capacity.prompt_tokens, batch.capacity.completion_tokens),
    )
    return sequences, torch.cat([completion_counts, prompt_counts]).int()


def checked_decode_kernel(kernel: DecodeKernel) -> DecodeKernel:
    """Wrap `kernel` for a start-up check: it raises FastPathUnsupported unless its output agrees with `padded`."""

    def checked(
        batch: DecodeBatch,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        expected = padded(batch, query, keys, values, mask_spec, scaling)
        found = kernel(batch, query, keys, values, mask_spec, scaling)
        real_rows = len(batch.slots)
        error = relative_error(found[:real_rows], expected[:real_rows])
        tolerance = 1e-3 if values.dtype == torch.float32 else 0.05
        if not error <= tolerance:  # NaN fails too
            raise FastPathUnsupported(f"its output was off by {error:.1g}")
        return expected

    return checked
