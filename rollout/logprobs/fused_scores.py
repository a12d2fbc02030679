"""`score_tokens` as Triton kernels, which read the logits once in each direction and make no float32 copy of them."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096  # logits of one token
_LOWEST = tl.constexpr(-1e30)  # stands for a logit of -inf, whose difference from itself would be NaN


def fused_score_tokens(logits: Tensor, targets: Tensor, temperature: float, details: bool) -> Tensor:
    """What `score_tokens` returns. The `details` cost little, so they are always computed."""
    logps, other_scores = _FusedScores.apply(logits.contiguous(), targets.contiguous(), float(temperature))
    return torch.cat([logps[:, None], other_scores], dim=-1)


class _FusedScores(torch.autograd.Function):
    """The backward pass overwrites the logits with their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        tokens, vocabulary = logits.shape
        logps = logits.new_empty(tokens, dtype=torch.float32)
        other_scores = logits.new_empty(tokens, 2, dtype=torch.float32)  # the entropy, and the untempered log-prob
        normalizers = logits.new_empty(tokens, 2, dtype=torch.float32)  # the largest logit, and the sum of the weights
        _forward_kernel[(tokens,)](
            logits, targets, logps, other_scores, normalizers, temperature, vocabulary, BLOCK, num_warps=8
        )
        ctx.save_for_backward(logits, targets, normalizers)
        ctx.mark_non_differentiable(other_scores)
        ctx.temperature = temperature
        return logps, other_scores

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, normalizers = ctx.saved_tensors
        tokens, vocabulary = logits.shape
        _backward_kernel[tokens, triton.cdiv(vocabulary, BLOCK)](
            logits, targets, normalizers, grad_logps.contiguous(), ctx.temperature, vocabulary, BLOCK, num_warps=8
        )
        torch.autograd.graph.increment_version(logits)  # so that a second backward pass raises an error
        return logits.detach(), None, None


@triton.jit(do_not_specialize=["targets_ptr"])
def _forward_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    logps_ptr: tl.tensor,
    other_scores_ptr: tl.tensor,
    normalizers_ptr: tl.tensor,
    temperature: float,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An online softmax over one token's logits. A weight is exp((logit - largest) / temperature)."""
    token = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + token * VOCABULARY
    inverse_temperature = 1 / temperature
    largest = tl.full((), _LOWEST, tl.float32)
    weights = tl.zeros((BLOCK,), tl.float32)
    weighted_logs = tl.zeros((BLOCK,), tl.float32)  # weight * log(weight)
    untempered_weights = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + columns, columns < VOCABULARY, other=float("-inf")).to(tl.float32)
        logits = tl.where(logits < _LOWEST, _LOWEST, logits)  # unlike `maximum`, this keeps a NaN
        new_largest = tl.maximum(largest, tl.max(logits))
        shift = largest - new_largest
        largest = new_largest

        log_rescale = shift * inverse_temperature
        rescale = tl.exp(log_rescale)
        log_weights = (logits - largest) * inverse_temperature
        block_weights = tl.exp(log_weights)
        weighted_logs = rescale * weighted_logs + rescale * log_rescale * weights + block_weights * log_weights
        weights = rescale * weights + block_weights
        untempered_weights = tl.exp(shift) * untempered_weights + tl.exp(logits - largest)

    total = tl.sum(weights)
    target_logit = tl.load(row_ptr + tl.load(targets_ptr + token)).to(tl.float32) - largest
    tl.store(logps_ptr + token, target_logit * inverse_temperature - tl.log(total))
    tl.store(other_scores_ptr + 2 * token, tl.log(total) - tl.sum(weighted_logs) / total)
    tl.store(other_scores_ptr + 2 * token + 1, target_logit - tl.log(tl.sum(untempered_weights)))
    tl.store(normalizers_ptr + 2 * token, largest)
    tl.store(normalizers_ptr + 2 * token + 1, total)


@triton.jit(do_not_specialize=["targets_ptr"])
def _backward_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    normalizers_ptr: tl.tensor,
    grad_logps_ptr: tl.tensor,
    temperature: float,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits_ptr + token * VOCABULARY + columns
    inverse_temperature = 1 / temperature
    largest = tl.load(normalizers_ptr + 2 * token)
    inverse_total = 1 / tl.load(normalizers_ptr + 2 * token + 1)
    logits = tl.load(pointers, columns < VOCABULARY).to(tl.float32)
    probs = tl.exp((logits - largest) * inverse_temperature) * inverse_total
    one_hot = (columns == tl.load(targets_ptr + token)).to(tl.float32)
    grad_logp = tl.load(grad_logps_ptr + token) * inverse_temperature
    tl.store(pointers, grad_logp * (one_hot - probs), columns < VOCABULARY)
