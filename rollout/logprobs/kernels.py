"""Attention over a packed row that copies no prompt's keys. `by_segment` is what each has to agree with."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rollout.attention import Reach, Scoring, Unsupported
from rollout.logprobs.packed import Kernel, Packed, by_segment

BLOCK = 128  # tokens on each side of a block of flex attention


def merged(row: Packed, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """For a CPU. All of a prompt's completions read it in one call, and log-sum-exps merge that with the rest."""
    if scoring.softcap or not reach.is_causal:
        return by_segment(row, query, key, value, reach, scoring)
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


@cache
def _compiled_flex() -> Any:
    return torch.compile(flex_attention)


def block_mask(row: Packed, reach: Reach) -> BlockMask:
    """Which blocks of scores to compute, and the rule within them. torch's own way takes a mask of the whole row."""
    positions, rule, count = row.positions, reach.rule, -(-len(row.positions) // BLOCK)
    reaches = positions.new_tensor([s.reach for s in row.segments for _ in range(s.start, s.stop)])

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < reaches[k]) & rule(batch, head, positions[q], positions[k])

    furthest = torch.nn.functional.pad(reaches, (0, count * BLOCK - len(reaches))).view(count, BLOCK).amax(-1)
    starts = torch.arange(count, device=positions.device) * BLOCK
    needed = (starts[:, None] < furthest).tril().int()[None, None]  # [1, 1, blocks of queries, blocks of keys]
    order = needed.argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(
        needed.sum(-1).int(), order, BLOCK_SIZE=BLOCK, mask_mod=sees, seq_lengths=(len(positions), len(positions))
    )


def flex(row: Packed, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """For a GPU. One launch serves the whole row, with any window or cap."""
    if "blocks" not in reach.masks:
        reach.masks["blocks"] = block_mask(row, reach)
    cap = scoring.softcap
    # It is compiled for each rule, with and without gradients, and for short rows. Past the limit it would run unfused.
    with torch._dynamo.config.patch(recompile_limit=64), torch.autocast(query.device.type, enabled=False):
        return _compiled_flex()(
            query,
            key,
            value,
            score_mod=(lambda score, batch, head, q, k: (score / cap).tanh() * cap) if cap else None,
            block_mask=reach.masks["blocks"],
            scale=scoring.scale,
            enable_gqa=True,
            kernel_options={"BACKEND": "TRITON"},  # or a short row would get another kernel, which nothing has checked
        ).transpose(1, 2)


def checked(kernel: Kernel) -> Kernel:
    """A kernel that raises unless `kernel` gives the output and the gradients of `by_segment`."""

    def attend(row: Packed, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        def results(kernel: Kernel) -> list[Tensor]:
            with torch.enable_grad(), torch.autocast(query.device.type, enabled=False):
                inputs = [x.detach().requires_grad_() for x in (query, key, value)]
                output = kernel(row, inputs[0], inputs[1], inputs[2], reach, scoring)
                signs = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
                return [x.detach().float() for x in (output, *torch.autograd.grad(output, inputs, signs.to(output)))]

        expected = results(by_segment)
        limit = 1e-3 if value.dtype == torch.float32 else 0.1
        for found, wanted in zip(results(kernel), expected, strict=True):
            if not (error := float((found - wanted).norm() / (wanted.norm() + 1e-12))) <= limit:
                raise Unsupported(f"its output or gradient was off by {error:.1g}")
        return expected[0].to(value.dtype)

    return attend
