"""From logits to the next token."""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.base import Sampling

BLOCK = 128  # tokens. It divides most vocabularies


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

    tokens = _inverse_cdf(_truncated(scores.exp(), sampling), draws)
    if greedy is not None:
        tokens = torch.where(greedy, logits.argmax(-1), tokens)
    return tokens, logps.gather(-1, tokens[:, None])[:, 0]


def _inverse_cdf(probs: Tensor, draws: Tensor) -> Tensor:
    """For each row, the token at which the running sum passes its draw.

    A running sum over a whole vocabulary is slow, so the draw finds a block first, and then a token in it. Both sums
    are float64, as float32 would swallow the rarest tokens.
    """
    rows, vocabulary = probs.shape
    if vocabulary % BLOCK:
        probs = torch.nn.functional.pad(probs, (0, -vocabulary % BLOCK))
    blocks = probs.view(rows, -1, BLOCK)
    masses = blocks.sum(-1).double()  # [rows, blocks]
    ends = masses.cumsum(-1)
    targets = draws[:, None] * ends[:, -1:]
    block = torch.searchsorted(ends, targets, right=True).clamp(max=blocks.shape[1] - 1)  # NaN sorts past the end
    share_of_block = (1 - (ends.gather(-1, block) - targets) / masses.gather(-1, block)).clamp(0, 1 - 1e-12)
    running = blocks.gather(1, block[..., None].expand(-1, 1, BLOCK))[:, 0].cumsum(-1, dtype=torch.float64)
    place = torch.searchsorted(running, share_of_block * running[:, -1:], right=True)
    return (block * BLOCK + place)[:, 0].clamp(max=vocabulary - 1)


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
