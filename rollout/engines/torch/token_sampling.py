"""Sampling the next token from logits, with the repetition penalty, temperature, min-p, top-k and top-p."""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.interface import Sampling

BLOCK_SIZE = 128  # tokens. It divides most vocabularies


def next_tokens(
    logits: Tensor, sampling: Sampling, uniforms: Tensor, is_greedy: Tensor | None, seen_tokens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Sample one token for each row, without waiting for the device.

    Args:
        logits: [rows, vocabulary]
        sampling: The sampling settings.
        uniforms: [rows], a random number in [0, 1) for each row.
        is_greedy: [rows], whether a row takes its likeliest token. None if no row does.
        seen_tokens: [rows, vocabulary], whether the repetition penalty applies to a token. None if there is no penalty.

    Returns:
        The tokens, and their log-probs under the full distribution at the sampling temperature. Each is [rows].
    """
    logits = logits.float()
    logps = (logits if sampling.temperature == 1 else logits / sampling.temperature).log_softmax(-1)
    penalized_logps = logps
    if seen_tokens is not None:
        logits = _apply_repetition_penalty(logits, seen_tokens, sampling.repetition_penalty)
        penalized_logps = (logits / sampling.temperature).log_softmax(-1)

    tokens = _inverse_cdf(_truncate(penalized_logps.exp(), sampling), uniforms)
    if is_greedy is not None:
        tokens = torch.where(is_greedy, logits.argmax(-1), tokens)
    return tokens, logps.gather(-1, tokens[:, None])[:, 0]


def _apply_repetition_penalty(logits: Tensor, seen_tokens: Tensor, penalty: float) -> Tensor:
    penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
    return torch.where(seen_tokens, penalized, logits)


def _truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Set the probabilities that min-p, top-k and top-p exclude to zero, without normalizing the others.

    Tokens that tie with the last one kept are kept too.
    """
    if sampling.min_p > 0:
        threshold = sampling.min_p * probs.amax(-1, keepdim=True)
        probs = _zero_below(probs, threshold)
    if 0 < sampling.top_k < probs.shape[-1]:
        probs = _zero_below(probs, probs.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        descending = probs.sort(descending=True).values
        cumulative = descending.cumsum(-1)
        last_kept = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
        probs = _zero_below(probs, descending.gather(-1, last_kept))
    return probs


def _zero_below(probs: Tensor, threshold: Tensor) -> Tensor:
    """`probs` [rows, vocabulary] with zeros where they are below their row's `threshold` [rows, 1]."""
    return probs * (probs >= threshold)


def _inverse_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    """For each row, the token at which the cumulative probability passes the fraction `uniforms` of the row's total.

    A cumulative sum over the full vocabulary is slow, so this finds a block of tokens first, and then a token in that
    block. Both cumulative sums are float64, because float32 would round the rarest tokens away.
    """
    rows, vocabulary = probs.shape
    if vocabulary % BLOCK_SIZE:
        probs = torch.nn.functional.pad(probs, (0, -vocabulary % BLOCK_SIZE))
    blocks = probs.view(rows, -1, BLOCK_SIZE)

    block_masses = blocks.sum(-1).double()  # [rows, blocks]
    block_ends = block_masses.cumsum(-1)
    targets = uniforms[:, None] * block_ends[:, -1:]  # [rows, 1]
    last_block = blocks.shape[1] - 1
    block_index = torch.searchsorted(block_ends, targets, right=True).clamp(max=last_block)  # NaN sorts past the end

    mass_after_target = block_ends.gather(-1, block_index) - targets
    fraction_of_block = (1 - mass_after_target / block_masses.gather(-1, block_index)).clamp(0, 1 - 1e-12)
    block_probs = blocks.gather(1, block_index[..., None].expand(-1, 1, BLOCK_SIZE))[:, 0]  # [rows, BLOCK_SIZE]
    cumulative = block_probs.cumsum(-1, dtype=torch.float64)
    index_in_block = torch.searchsorted(cumulative, fraction_of_block * cumulative[:, -1:], right=True)
    return (block_index * BLOCK_SIZE + index_in_block)[:, 0].clamp(max=vocabulary - 1)
