"""The fast attention kernels for the packed layout: `merged` for a CPU, and `varlen` for a GPU.

Each is a `PackedKernel`, and has to agree with the fallback kernel `by_segment`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout import flash_attention
from rollout.attention_hook import AttentionMaskSpec, AttentionScaling, FastPathUnsupported
from rollout.fast_path_checks import relative_error
from rollout.logprobs.packed import PackedBatch, PackedKernel, Segment, by_segment
from sharding import upload

MAX_KEYS_PER_CALL = 1 << 16  # of FlashAttention. With their values and gradients they take 1 to 3 GB


def packed_kernel_for(device: torch.device) -> PackedKernel:
    """The fast kernel for `device`."""
    return varlen if device.type == "cuda" else merged


def merged(
    batch: PackedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The CPU's kernel, which copies no keys.

    All of a prompt's completions attend to it in one call, and each attends to itself in another. The results are
    merged by their log-sum-exps.
    """
    if scaling.softcap or not mask_spec.is_causal:
        return by_segment(batch, query, key, value, mask_spec, scaling)
    query = _with_contiguous_last_dim(query)
    key = _with_contiguous_last_dim(key)
    value = _with_contiguous_last_dim(value)
    return _MergedAttention.apply(query, key, value, batch, scaling.scale).transpose(1, 2)


def _with_contiguous_last_dim(states: Tensor) -> Tensor:
    """torch's CPU flash attention assumes this."""
    return states if states.stride(-1) == 1 else states.contiguous()


def _attention_blocks(batch: PackedBatch) -> Iterator[tuple[slice, slice, bool]]:
    """Blocks of the attention matrix that together cover each allowed query-key pair once.

    A block is its queries, its keys, and whether it is causal. The causal blocks, in which a segment attends to itself,
    come first. In each of the others, all descendants of a segment attend to all of its tokens.
    """
    for segment in batch.query_segments:
        yield batch.query_slice(segment.start, segment.stop), slice(segment.start, segment.stop), True
    for segment in batch.segments:
        if segment.descendants_stop > segment.stop:
            yield batch.query_slice(segment.stop, segment.descendants_stop), slice(segment.start, segment.stop), False


class _MergedAttention(torch.autograd.Function):
    """Attention over [1, heads, tokens, dim], block by block.

    Given the merged output and log-sum-exp, the backward kernel yields each block's exact term of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float) -> Tensor:
        _, heads, tokens, dim = query.shape
        # [1, heads, tokens, dim], stored token by token, as the layer's output projection reads it.
        output = query.new_empty(1, tokens, heads, dim).transpose(1, 2)
        logsumexp = query.new_empty(1, tokens, heads, dtype=torch.float32).transpose(1, 2)  # [1, heads, tokens]
        for queries, keys, is_causal in _attention_blocks(batch):
            block_output, block_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], is_causal=is_causal, scale=scale
            )
            if is_causal:  # the first block of these queries
                output[:, :, queries] = block_output
                logsumexp[:, :, queries] = block_logsumexp
            else:
                block_weight = (block_logsumexp - logsumexp[:, :, queries]).sigmoid_()  # its share of the softmax
                output[:, :, queries].lerp_(block_output, block_weight[..., None].to(block_output.dtype))
                logsumexp[:, :, queries] = logsumexp[:, :, queries].logaddexp(block_logsumexp)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.batch = batch
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        grad_query = torch.zeros_like(query)
        grad_key = torch.zeros_like(key)
        grad_value = torch.zeros_like(value)
        for queries, keys, is_causal in _attention_blocks(ctx.batch):
            block_grads = _block_backward(
                grad_output[:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                output[:, :, queries],
                logsumexp[:, :, queries],
                is_causal,
                ctx.scale,
            )
            grad_query[:, :, queries].add_(block_grads[0])
            grad_key[:, :, keys].add_(block_grads[1])
            grad_value[:, :, keys].add_(block_grads[2])
        return grad_query, grad_key, grad_value, None, None


def _block_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """One block's gradients for `query`, `key` and `value`.

    torch's kernel gives each key head to one thread, and models have few of those. So each query head gets a view of
    its key head here, and the views' gradients are summed.
    """
    key_heads = key.shape[1]
    queries_per_key = query.shape[1] // key_heads

    def by_key_head(states: Tensor) -> Tensor:
        return states[0].unflatten(0, (key_heads, queries_per_key))

    def for_each_query_head(states: Tensor) -> Tensor:
        return states[0, :, None].expand(-1, queries_per_key, -1, -1)

    dropout = 0.0
    grad_query, grad_key, grad_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        by_key_head(grad_output),  # [key heads, queries per key, tokens, dim]
        by_key_head(query),
        for_each_query_head(key),
        for_each_query_head(value),
        by_key_head(output),
        by_key_head(logsumexp),
        dropout,
        is_causal,
        scale=scale,
    )
    return grad_query.flatten(0, 1)[None], grad_key.sum(1)[None], grad_value.sum(1)[None]


def varlen(
    batch: PackedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The GPU's kernel: variable-length FlashAttention, with one sequence for each segment.

    A sequence's queries are the segment's. Its keys are those of the segment's ancestors, followed by its own.
    """
    if not flash_attention.supports(query, value, mask_spec, scaling):
        return by_segment(batch, query, key, value, mask_spec, scaling)
    if "calls" not in mask_spec.cache:
        mask_spec.cache["calls"] = [_plan_call(batch, segments) for segments in _segments_by_call(batch)]
    query = query[0].transpose(0, 1).contiguous()  # [tokens, heads, dim]
    key = key[0].transpose(0, 1).contiguous()
    value = value[0].transpose(0, 1).contiguous()
    return _VarlenAttention.apply(query, key, value, mask_spec.cache["calls"], scaling.scale, mask_spec.window)[None]


class _FlashCall(NamedTuple):
    """One FlashAttention call, over consecutive segments.

    The kernel needs a sequence's keys next to each other, so a prompt's keys are copied for each of its completions.
    """

    queries: slice  # of the packed row
    key_indices: Tensor  # into the packed row, sequence by sequence
    sequences: flash_attention.VarlenSequences

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """This call's queries, keys and values, from those of the full row."""
        return query[self.queries], key.index_select(0, self.key_indices), value.index_select(0, self.key_indices)


def _segments_by_call(batch: PackedBatch) -> list[list[Segment]]:
    """Usually one call takes all. Many short completions of a long prompt take more, which bounds the copied keys."""
    calls: list[list[Segment]] = [[]]
    keys_in_call = 0
    for segment in batch.query_segments:
        keys = batch.context_length(segment)
        if calls[-1] and keys_in_call + keys > MAX_KEYS_PER_CALL:
            calls.append([])
            keys_in_call = 0
        calls[-1].append(segment)
        keys_in_call += keys
    return calls


def _plan_call(batch: PackedBatch, segments: list[Segment]) -> _FlashCall:
    query_counts = [segment.stop - segment.start for segment in segments]
    key_counts = [batch.context_length(segment) for segment in segments]
    query_starts = [0, *accumulate(query_counts)]
    key_starts = [0, *accumulate(key_counts)]
    starts = upload([query_starts, key_starts], batch.ids.device, torch.int32)  # one copy for both
    sequences = flash_attention.VarlenSequences(starts[0], starts[1], max(query_counts), max(key_counts))
    queries = batch.query_slice(segments[0].start, segments[-1].stop)
    return _FlashCall(queries, batch.context_indices(segments), sequences)


class _VarlenAttention(torch.autograd.Function):
    """Attention over [tokens, heads, dim]. The copies of keys and values are not saved, but made again in backward."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[_FlashCall], scale: float, window: int | None
    ) -> Tensor:
        results = [
            flash_attention.forward(*call.inputs(query, key, value), call.sequences, scale, causal=True, window=window)
            for call in calls
        ]
        output = _concatenate([result.output for result in results])
        logsumexps = [result.logsumexp for result in results]
        ctx.save_for_backward(query, key, value, output, *logsumexps)
        ctx.rng = (results[0].rng_state, results[0].rng_offset)
        ctx.calls = calls
        ctx.scale = scale
        ctx.window = window
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *logsumexps = ctx.saved_tensors
        grad_queries = []
        # The gradients of a key's copies are summed in float32.
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)
        for call, logsumexp in zip(ctx.calls, logsumexps, strict=True):
            result = flash_attention.FlashOutput(output[call.queries], logsumexp, *ctx.rng)
            call_query, call_key, call_value = call.inputs(query, key, value)
            call_grad_query, call_grad_key, call_grad_value = flash_attention.backward(
                grad_output[call.queries],
                call_query,
                call_key,
                call_value,
                result,
                call.sequences,
                ctx.scale,
                ctx.window,
            )
            grad_queries.append(call_grad_query)
            grad_key.index_add_(0, call.key_indices, call_grad_key.float())
            grad_value.index_add_(0, call.key_indices, call_grad_value.float())
        return _concatenate(grad_queries), grad_key.to(key.dtype), grad_value.to(value.dtype), None, None, None


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` that does not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def checked_packed_kernel(kernel: PackedKernel) -> PackedKernel:
    """Wrap `kernel` for a start-up check: it raises FastPathUnsupported unless it agrees with `by_segment`.

    The output and all three gradients are compared, in every layer.
    """

    def checked(
        batch: PackedBatch,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        def output_and_gradients(attend: PackedKernel, dtype: torch.dtype) -> list[Tensor]:
            uncached_spec = replace(mask_spec, cache={})  # cached masks may have another dtype
            with torch.enable_grad(), torch.autocast(query.device.type, enabled=False):
                inputs = [states.detach().to(dtype).requires_grad_() for states in (query, key, value)]
                output = attend(batch, inputs[0], inputs[1], inputs[2], uncached_spec, scaling)
                # Arbitrary values of both signs, made without a random generator.
                grad_output = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
                gradients = torch.autograd.grad(output, inputs, grad_output.to(output))
                return [tensor.detach().float() for tensor in (output, *gradients)]

        exact_results = output_and_gradients(by_segment, torch.float32)
        if value.dtype == torch.float32:
            fallback_results = exact_results
            tolerance = 1e-3
        else:
            fallback_results = output_and_gradients(by_segment, value.dtype)
            tolerance = 0.1
        kernel_results = output_and_gradients(kernel, value.dtype)

        for found, fallback, exact in zip(kernel_results, fallback_results, exact_results, strict=True):
            error = relative_error(found, exact)
            # With large keys, such as Qwen2's, the queries' gradient is mostly rounding error in any bf16 kernel.
            if not error <= max(tolerance, 3 * relative_error(fallback, exact)):
                raise FastPathUnsupported(f"its output or gradient was off by {error:.1g}")
        return fallback_results[0].to(value.dtype)

    return checked
