"""The attention kernels for appending tokens to sequences in the KV cache, as an episode's observations are.

The new tokens of all the sequences are packed into one row. Each attends to its prompt's slot, and to its own slot up
to itself. `by_sequence` works anywhere, and `varlen` is for a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from rollout import attention_hook, flash_attention
from rollout.attention_hook import AttentionMaskSpec, AttentionScaling, FastPathUnsupported
from rollout.engines.torch.kv_cache import CacheCapacity, CacheSlot
from rollout.fast_path_checks import relative_error
from rollout.logprobs import packed_attention
from sharding import upload


class _Extension(NamedTuple):
    """One sequence of an ExtendBatch."""

    queries: range  # its new tokens, in the packed row
    prompt: range  # in the cache
    completion: range  # in the cache, with the new tokens

    @property
    def key_count(self) -> int:
        return len(self.prompt) + len(self.completion)


def _indices(ranges: Sequence[range], device: torch.device) -> Tensor:
    return upload(torch.cat([torch.arange(span.start, span.stop) for span in ranges]), device)


class ExtendBatch:
    """The inputs of a forward pass that appends `new_ids` to the sequences in `slots`.

    Attributes:
        extensions: Where each sequence's queries and keys are.
        ids: The new tokens, [tokens].
        positions: Each one's position in its own sequence, [tokens].
        cache_indices: Where its key and value go, [tokens].
        last_indices: The index in the row of each sequence's last token, [sequences].
    """

    def __init__(
        self, capacity: CacheCapacity, slots: Sequence[CacheSlot], new_ids: Sequence[list[int]], device: torch.device
    ) -> None:
        self.extensions: list[_Extension] = []
        positions = []
        cache_indices = []
        tokens = 0
        for slot, ids in zip(slots, new_ids, strict=True):
            prompt_start = capacity.prompt_start(slot.prompt_slot)
            completion_start = capacity.row_start(slot.index)
            extension = _Extension(
                queries=range(tokens, tokens + len(ids)),
                prompt=range(prompt_start, prompt_start + slot.prompt_length),
                completion=range(completion_start, completion_start + slot.length + len(ids)),
            )
            self.extensions.append(extension)
            positions.append(range(slot.prompt_length + slot.length, extension.key_count))
            cache_indices.append(extension.completion[slot.length :])
            tokens += len(ids)

        self.ids = upload(list(chain.from_iterable(new_ids)), device)
        self.positions = _indices(positions, device)
        self.cache_indices = _indices(cache_indices, device)
        self.last_indices = upload([extension.queries[-1] for extension in self.extensions], device)


# One layer's attention. It takes the query as [tokens, heads, dim], and returns that shape. Keys and values are the
# layer's full KV cache, [cache tokens, key heads, dim], which already has the new tokens.
ExtendKernel = Callable[[ExtendBatch, Tensor, Tensor, Tensor, AttentionMaskSpec, AttentionScaling], Tensor]


def extend_kernel_for(device: torch.device) -> ExtendKernel:
    """The fastest kernel for `device`."""
    return varlen if device.type == "cuda" else by_sequence


def by_sequence(
    batch: ExtendBatch,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The kernel for any device, dtype and mask. Each sequence attends to a copy of its keys."""

    def read(states: Tensor, *spans: range) -> Tensor:
        """Those tokens of [tokens, heads, dim], as [1, heads, tokens, dim]."""
        return torch.cat([states[span.start : span.stop] for span in spans]).transpose(0, 1)[None]

    outputs = []
    for extension in batch.extensions:
        output = attention_hook.dense_attention(
            read(query, extension.queries),
            read(keys, extension.prompt, extension.completion),
            read(values, extension.prompt, extension.completion),
            _mask(extension, mask_spec, like=values),
            scaling,
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _mask(extension: _Extension, mask_spec: AttentionMaskSpec, like: Tensor) -> Tensor:
    """The sequence's additive mask, [queries, keys]."""
    shape = (len(extension.queries), extension.key_count)
    if shape not in mask_spec.cache:
        positions = torch.arange(extension.key_count, device=like.device)
        allowed = mask_spec.allowed(positions[-len(extension.queries) :, None], positions)
        mask_spec.cache[shape] = attention_hook.additive_mask(allowed, like.dtype)
    return mask_spec.cache[shape]


class _VarlenCall(NamedTuple):
    """One FlashAttention call, over consecutive sequences."""

    queries: slice  # of the packed row
    key_indices: Tensor  # into the cache, sequence by sequence
    sequences: flash_attention.VarlenSequences


def varlen(
    batch: ExtendBatch,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The GPU's kernel: variable-length FlashAttention, over copies that put each sequence's keys together."""
    if not flash_attention.supports(query, values, mask_spec, scaling):
        return by_sequence(batch, query, keys, values, mask_spec, scaling)
    if "calls" not in mask_spec.cache:
        mask_spec.cache["calls"] = [_plan_call(extensions, query.device) for extensions in _extensions_by_call(batch)]
    outputs = []
    for call in mask_spec.cache["calls"]:
        result = flash_attention.forward(
            query[call.queries].contiguous(),
            keys.index_select(0, call.key_indices),
            values.index_select(0, call.key_indices),
            call.sequences,
            scaling.scale,
            causal=True,
            window=mask_spec.window,
        )
        outputs.append(result.output)
    return torch.cat(outputs)


def _extensions_by_call(batch: ExtendBatch) -> list[list[_Extension]]:
    """Usually one call takes all. Many long episodes take more, which bounds the copied keys."""
    calls: list[list[_Extension]] = [[]]
    keys_in_call = 0
    for extension in batch.extensions:
        if calls[-1] and keys_in_call + extension.key_count > packed_attention.MAX_KEYS_PER_CALL:
            calls.append([])
            keys_in_call = 0
        calls[-1].append(extension)
        keys_in_call += extension.key_count
    return calls


def _plan_call(extensions: list[_Extension], device: torch.device) -> _VarlenCall:
    query_counts = [len(extension.queries) for extension in extensions]
    key_counts = [extension.key_count for extension in extensions]
    starts = upload([[0, *accumulate(query_counts)], [0, *accumulate(key_counts)]], device, torch.int32)
    key_spans = [span for extension in extensions for span in (extension.prompt, extension.completion)]
    return _VarlenCall(
        queries=slice(extensions[0].queries.start, extensions[-1].queries.stop),
        key_indices=_indices(key_spans, device),
        sequences=flash_attention.VarlenSequences(starts[0], starts[1], max(query_counts), max(key_counts)),
    )


def checked_extend_kernel(kernel: ExtendKernel) -> ExtendKernel:
    """Wrap `kernel` for a start-up check: it raises FastPathUnsupported unless its output agrees with `by_sequence`."""

    def checked(
        batch: ExtendBatch,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        expected = by_sequence(batch, query, keys, values, mask_spec, scaling)
        error = relative_error(kernel(batch, query, keys, values, mask_spec, scaling), expected)
        tolerance = 1e-3 if values.dtype == torch.float32 else 0.05
        if not error <= tolerance:  # NaN fails too
            raise FastPathUnsupported(f"its output was off by {error:.1g}")
        return expected

    return checked
