"""From logits to the next token."""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.base import Sampling


def next_tokens(
    logits: Tensor, sampling: Sampling, draws: Tensor, greedy: Tensor | None, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-prob under the whole distribution at the sampling temperature.

    logits and seen (for the repetition penalty) are [rows, vocabulary]. draws, in [0, 1), and greedy are [rows].
    Nothing here waits for the device.
    """
    logits = logits.float()
    logps = scores = (logits if sampling.temperature == 1 else logits / sampling.temperature).log_softmax(-1)
    if seen is not None:
        penalty = sampling.repetition_penalty
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        scores = (logits / sampling.temperature).log_softmax(-1)

    # In float32 the running sum would swallow the rarest tokens.
    cumulative = _truncated(scores.exp(), sampling).cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
    tokens = tokens.clamp(max=logits.shape[-1] - 1)  # NaN sorts past the end
    if greedy is not None:
        tokens = torch.where(greedy, logits.argmax(-1), tokens)
    return tokens, logps.gather(-1, tokens[:, None])[:, 0]


def _truncated(probs: Tensor, sampling: Sampling) -> Tensor:
    """`probs` with zeros for the tokens that are cut. Tokens that tie with the last one kept are kept."""
    if sampling.min_p > 0:
        probs = probs * (probs >= sampling.min_p * probs.amax(-1, keepdim=True))
    if 0 < sampling.top_k < probs.shape[-1]:
        probs = probs * (probs >= probs.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        ranked = probs.sort(descending=True).values
        cumulative = ranked.cumsum(-1)
        last = (cumulative < sampling.top_p * cumulative[:, -1:]).sum(-1, keepdim=True)
        probs = probs * (probs >= ranked.gather(-1, last))
    return probs
