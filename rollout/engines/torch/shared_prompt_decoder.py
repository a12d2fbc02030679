"""The fast Decoder: a prompt's keys and values are stored once, and sequences can join or leave between steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from rollout import attention_hook
from rollout.attention_hook import AttentionMaskSpec, AttentionScaling
from rollout.engines.torch import cuda_graphs, decode_attention, extend_attention
from rollout.engines.torch.decoders import Decoder
from rollout.engines.torch.kv_cache import CacheCapacity, CacheSlot, DecodeBatch, KVCache
from rollout.groups import Group
from rollout.logprobs.packed import PackedBatch, PackedKernel, by_segment
from sharding import upload


def _tokens_first(states: Tensor) -> Tensor:
    """A view of [1, heads, tokens, dim] as [tokens, heads, dim]."""
    return states[0].transpose(0, 1)


class _Prefill(PackedBatch):
    """The AttentionLayout of a prefill: packed prompts, whose keys and values are also written to their slots."""

    def __init__(
        self, prompts: dict[int, list[int]], cache: KVCache, device: torch.device, kernel: PackedKernel
    ) -> None:
        super().__init__([Group(prompt) for prompt in prompts.values()], device, kernel)
        self._cache = cache
        self._layer_numbers = count()  # the layers call `attend` in order
        indices = [cache.capacity.prompt_start(slot) + torch.arange(len(prompt)) for slot, prompt in prompts.items()]
        self._cache_indices = upload(torch.cat(indices), device)
        self._row_indices = self.context_indices(self.prompt_segments)  # a shared prefix is repeated for each prompt

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        prompt_keys = _tokens_first(key).index_select(0, self._row_indices)
        prompt_values = _tokens_first(value).index_select(0, self._row_indices)
        self._cache.write(next(self._layer_numbers), self._cache_indices, prompt_keys, prompt_values)
        return super().attend(module, query, key, value, mask_spec, scaling)


class _Extend:
    """The AttentionLayout of a pass that appends several tokens to each of some sequences in the KV cache."""

    def __init__(
        self, batch: extend_attention.ExtendBatch, cache: KVCache, kernel: extend_attention.ExtendKernel
    ) -> None:
        self._batch = batch
        self._cache = cache
        self._kernel = kernel
        self._layer_numbers = count()  # the layers call `attend` in order

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        """Write the new keys and values to the KV cache, and attend over it."""
        layer = next(self._layer_numbers)
        keys, values = self._cache.write(layer, self._batch.cache_indices, _tokens_first(key), _tokens_first(value))
        return self._kernel(self._batch, _tokens_first(query), keys, values, mask_spec, scaling)[None]


class _Step:
    """The AttentionLayout of one decode step. The model sees the sequences' new tokens side by side, as one row."""

    def __init__(self, batch: DecodeBatch, cache: KVCache, kernel: decode_attention.DecodeKernel) -> None:
        self._batch = batch
        self._cache = cache
        self._kernel = kernel
        self._layer_numbers = count()  # the layers call `attend` in order
        self._cache_indices = batch.completion_starts + batch.completion_lengths

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        """Write the new keys and values to the KV cache, and attend over it."""
        query = _tokens_first(query)  # [rows, heads, dim]
        key = _tokens_first(key)
        value = _tokens_first(value)
        keys, values = self._cache.write(next(self._layer_numbers), self._cache_indices, key, value)
        key_heads = key.shape[1]
        query = query.unflatten(1, (key_heads, -1)).contiguous()  # [rows, key heads, query heads per key head, dim]
        output = self._kernel(self._batch, query, keys, values, mask_spec, scaling)
        return output.flatten(1, 2)[None]


class SharedPromptDecoder(Decoder):
    """The Decoder for models whose attention goes through `rollout.attention_hook`.

    Args:
        lm: The Hugging Face model.
        capacity: The size of the KV cache.
        prefill_kernel: The attention kernel for prompts.
        decode_kernel: The attention kernel for decode steps.
        use_graphs: Whether to record decode steps as CUDA graphs, and replay them.
        extend_kernel: The attention kernel for `extend`.
    """

    description = "continuous batching and one KV cache for each prompt"
    continuous = True
    _batch: DecodeBatch  # the current one

    def __init__(
        self,
        lm: Any,
        capacity: CacheCapacity,
        prefill_kernel: PackedKernel = by_segment,
        decode_kernel: decode_attention.DecodeKernel = decode_attention.padded,
        use_graphs: bool = False,
        extend_kernel: extend_attention.ExtendKernel = extend_attention.by_sequence,
    ) -> None:
        super().__init__(lm, capacity)
        self.max_steps_per_wait = cuda_graphs.MAX_STEPS_PER_WAIT if use_graphs else 1
        self._prefill_kernel = prefill_kernel
        self._decode_kernel = decode_kernel
        self._extend_kernel = extend_kernel
        self._cache = KVCache(capacity)
        self._recorder = cuda_graphs.CudaGraphRecorder() if use_graphs else None
        self._batches: dict[int, DecodeBatch] = {}  # by their size
        self._graphs: dict[tuple[int, int], Callable[[], Tensor]] = {}  # by `_graph_key`

    def prefill(self, prompts: dict[int, list[int]]) -> Tensor:
        batch = _Prefill(prompts, self._cache, self.device, self._prefill_kernel)
        last_indices = upload([segment.stop - 1 for segment in batch.prompt_segments], self.device)
        return batch.forward(self.lm, logits_to_keep=last_indices).logits[0]

    def extend(self, slots: Sequence[CacheSlot], new_ids: Sequence[list[int]]) -> Tensor:
        """Append `new_ids` to each of `slots`, in one forward pass. Returns the next logits, [slots, vocabulary]."""
        batch = extend_attention.ExtendBatch(self.capacity, slots, new_ids, self.device)
        layout = _Extend(batch, self._cache, self._extend_kernel)
        output = attention_hook.forward(self.lm, layout, batch.ids, batch.positions, logits_to_keep=batch.last_indices)
        for slot, ids in zip(slots, new_ids, strict=True):
            slot.length += len(ids)
        return output.logits[0]

    def set_batch(self, slots: Sequence[CacheSlot]) -> None:
        size = len(slots)
        if self._recorder:
            size = min(cuda_graphs.padded_batch_size(size), self.capacity.rows)
        if size not in self._batches:
            self._batches[size] = DecodeBatch(self.capacity, size, self.device)
        self._batch = self._batches[size]
        self._batch.set_slots(slots)

    def decode_step(self, tokens: Tensor) -> Tensor:
        batch = self._batch
        batch.tokens[: len(tokens)] = tokens
        batch.completion_width = self._completion_width()
        if self._recorder:
            logits = self._replay_graph(self._recorder)
        else:
            logits = _forward_step(self.lm, batch, self._cache, self._decode_kernel)
        batch.completion_lengths += batch.is_real
        for slot in batch.slots:
            slot.length += 1
        return logits[: len(tokens)]

    def _completion_width(self) -> int:
        """How many tokens of each completion slot the `padded` kernel reads in this step."""
        width = 1 + max(slot.length for slot in self._batch.slots)
        if self._recorder:  # each width needs its own graph, so only a few are used
            width = max(256, cuda_graphs.next_power_of_two(width))
        return min(width, self.capacity.completion_tokens)

    def _replay_graph(self, recorder: cuda_graphs.CudaGraphRecorder) -> Tensor:
        """Run the step from its CUDA graph, which is recorded on first use."""
        if self._graph_key() not in self._graphs:
            graph = recorder.record(partial(_forward_step, self.lm, self._batch, self._cache, self._decode_kernel))
            # The key is computed again, because only the recording shows whether a kernel depends on the width.
            self._graphs[self._graph_key()] = graph
        return self._graphs[self._graph_key()]()

    def _graph_key(self) -> tuple[int, int]:
        """The shapes that a graph is recorded for: the batch size, and the width if a kernel depends on it."""
        width = self._batch.completion_width if self._batch.uses_completion_width else 0
        return self._batch.size, width


def _forward_step(lm: Any, batch: DecodeBatch, cache: KVCache, kernel: decode_attention.DecodeKernel) -> Tensor:
    """One decode step's logits, [batch.size, vocabulary]. It changes no length, so a warm-up can safely repeat it."""
    positions = batch.prompt_lengths + batch.completion_lengths
    return attention_hook.forward(lm, _Step(batch, cache, kernel), batch.tokens, positions).logits[0]
