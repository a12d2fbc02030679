"""Each device's fast attention over a packed row. `by_segment` is what they have to agree with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout import flash
from rollout.attention import Reach, Scoring, Unsupported
from rollout.logprobs.packed import Kernel, Packed, Segment, by_segment
from rollout.probe import relative_error
from sharding.launch.transfers import upload

KEYS_IN_A_CALL = 1 << 16  # with their gradients, 1 to 3 GB


def for_device(device: torch.device) -> Kernel:
    return varlen if device.type == "cuda" else merged


def merged(row: Packed, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """For a CPU. All of a prompt's completions read it in one call, and log-sum-exps merge that with the rest."""
    if scoring.softcap or not reach.is_causal:
        return by_segment(row, query, key, value, reach, scoring)
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))  # as it assumes
    return _Merged.apply(query, key, value, row, scoring.scale).transpose(1, 2)


def _blocks(row: Packed) -> Iterator[tuple[slice, slice, bool]]:
    """Queries, keys, and whether that block of scores is causal or full. Together they hold each allowed pair once."""
    spans = [slice(segment.start, segment.stop) for segment in row.segments]
    yield from ((span, span, True) for span in spans)
    for segment, span in zip(row.segments, spans, strict=True):
        if segment.reach > segment.stop:
            yield slice(segment.stop, segment.reach), span, False


class _Merged(torch.autograd.Function):
    """Given the merged output and log-sum-exp, the backward pass of a block yields its exact share of the gradient."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, row: Packed, scale: float) -> Tensor:
        _, heads, tokens, dim = query.shape
        output = query.new_empty(1, tokens, heads, dim).transpose(1, 2)  # as the model's next layer wants it
        total = query.new_empty(1, tokens, heads, dtype=torch.float32).transpose(1, 2)
        for q, k, causal in _blocks(row):
            part, weight = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, q], key[:, :, k], value[:, :, k], is_causal=causal, scale=scale
            )
            if causal:
                output[:, :, q], total[:, :, q] = part, weight
            else:
                output[:, :, q].lerp_(part, (weight - total[:, :, q]).sigmoid_()[..., None].to(part.dtype))
                total[:, :, q] = total[:, :, q].logaddexp(weight)
        ctx.save_for_backward(query, key, value, output, total)
        ctx.row, ctx.scale = row, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total = ctx.saved_tensors
        sums = [torch.zeros_like(x) for x in (query, key, value)]
        for q, k, causal in _blocks(ctx.row):
            inputs = gradient[:, :, q], query[:, :, q], key[:, :, k], value[:, :, k], output[:, :, q], total[:, :, q]
            shares = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, causal, scale=ctx.scale
            )
            for whole, span, share in zip(sums, (q, k, k), shares, strict=True):
                whole[:, :, span].add_(share)
        return *sums, None, None


def varlen(row: Packed, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """For a GPU. FlashAttention over the whole row, in which each segment is a sequence that ends its own text."""
    if not flash.takes(query, value, reach, scoring):
        return by_segment(row, query, key, value, reach, scoring)
    if "calls" not in reach.masks:
        reach.masks["calls"] = list(_calls(row))
    query, key, value = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))  # [tokens, heads, dim]
    return _Varlen.apply(query, key, value, reach.masks["calls"], scoring.scale, reach.window)[None]


class _Call(NamedTuple):
    """Consecutive segments. The kernel wants each one's whole text, so a prompt's keys are copied for each."""

    queries: slice
    key_places: Tensor
    sequences: flash.Sequences

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query[self.queries], key.index_select(0, self.key_places), value.index_select(0, self.key_places)


def _calls(row: Packed) -> Iterator[_Call]:
    """Usually one. Many short completions of a long prompt take more, which bounds the memory of those copies."""
    runs: list[list[Segment]] = [[]]
    keys = 0
    for segment in row.segments:
        keys += _text_length(row, segment)
        if keys > KEYS_IN_A_CALL and runs[-1]:
            runs.append([])
            keys = _text_length(row, segment)
        runs[-1].append(segment)
    for segments in runs:
        query_counts = [segment.stop - segment.start for segment in segments]
        key_counts = [_text_length(row, segment) for segment in segments]
        starts = upload([[0, *accumulate(query_counts)], [0, *accumulate(key_counts)]], row.ids.device, torch.int32)
        sequences = flash.Sequences(starts[0], starts[1], max(query_counts), max(key_counts))
        yield _Call(slice(segments[0].start, segments[-1].stop), row.places_of_texts(segments), sequences)


def _text_length(row: Packed, segment: Segment) -> int:
    return sum(row.lengths[index] for index in segment.line)


class _Varlen(torch.autograd.Function):
    """The copies of keys and values are made again in backward, and not kept."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, calls: list[_Call], scale: float, window: int | None
    ) -> Tensor:
        results = [
            flash.forward(*call.inputs(query, key, value), call.sequences, scale, causal=True, window=window)
            for call in calls
        ]
        output = _concatenated([result.output for result in results])
        ctx.save_for_backward(query, key, value, output, *(result.logsumexp for result in results))
        ctx.rng = (results[0].rng_state, results[0].rng_offset)
        ctx.calls = calls
        ctx.scale = scale
        ctx.window = window
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *logsumexps = ctx.saved_tensors
        of_queries = []
        of_key = torch.zeros_like(key, dtype=torch.float32)
        of_value = torch.zeros_like(value, dtype=torch.float32)
        for call, logsumexp in zip(ctx.calls, logsumexps, strict=True):
            result = flash.Result(output[call.queries], logsumexp, *ctx.rng)
            queries, keys, values = call.inputs(query, key, value)
            shares = flash.backward(
                gradient[call.queries], queries, keys, values, result, call.sequences, ctx.scale, ctx.window
            )
            of_queries.append(shares[0])
            of_key.index_add_(0, call.key_places, shares[1].float())
            of_value.index_add_(0, call.key_places, shares[2].float())
        return _concatenated(of_queries), of_key.to(key.dtype), of_value.to(value.dtype), None, None, None


def _concatenated(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def checked(kernel: Kernel) -> Kernel:
    """A kernel that raises unless `kernel` gives the output and the gradients of `by_segment`."""

    def attend(row: Packed, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        def results(kernel: Kernel, dtype: torch.dtype) -> list[Tensor]:
            own_reach = replace(reach, masks={})  # a mask has a dtype
            with torch.enable_grad(), torch.autocast(query.device.type, enabled=False):
                inputs = [x.detach().to(dtype).requires_grad_() for x in (query, key, value)]
                output = kernel(row, inputs[0], inputs[1], inputs[2], own_reach, scoring)
                signs = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
                return [x.detach().float() for x in (output, *torch.autograd.grad(output, inputs, signs.to(output)))]

        exact = results(by_segment, torch.float32)
        plain = exact if value.dtype == torch.float32 else results(by_segment, value.dtype)
        limit = 1e-3 if value.dtype == torch.float32 else 0.1
        for found, rounded, wanted in zip(results(kernel, value.dtype), plain, exact, strict=True):
            error = relative_error(found, wanted)
            # With large keys, as Qwen2's, the queries' gradient is mostly rounding in any bf16 kernel.
            if not error <= max(limit, 3 * relative_error(rounded, wanted)):
                raise Unsupported(f"its output or gradient was off by {error:.1g}")
        return plain[0].to(value.dtype)

    return attend
