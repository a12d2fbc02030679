"""For the conformance check: what a sample has to be, given the policy's logits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process

from rollout.groups import Completion
from rollout.interface import Sampling

TOLERANCE = 1e-3  # the largest error allowed in a log-prob


def require(condition: object, message: str) -> None:
    """Like `assert`, but it holds under `python -O` too."""
    if not condition:
        raise AssertionError(message)


def expected_probs(logits: Tensor, context: list[int], sampling: Sampling) -> Tensor:
    """The probabilities [vocabulary] of the token after `context`, according to transformers' logits processors."""
    processors = logits_process.LogitsProcessorList(
        [
            logits_process.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
            logits_process.TemperatureLogitsWarper(float(sampling.temperature)),
            logits_process.MinPLogitsWarper(sampling.min_p),
            logits_process.TopKLogitsWarper(sampling.top_k or len(logits)),
            logits_process.TopPLogitsWarper(sampling.top_p),
        ]
    )
    processed = processors(torch.tensor([context]), logits[None].clone())
    return processed[0].softmax(-1)


def require_proper_end(completion: Completion, max_tokens: int, end_tokens: Collection[int]) -> None:
    """It has to end at its first end token, or else after `max_tokens`."""
    is_end = [token in end_tokens for token in completion.ids]
    require(not any(is_end[:-1]), "A sample continues after an end token.")
    require(completion.finished == is_end[-1], "`finished` does not say whether the last token is an end token.")
    require(len(completion.ids) == max_tokens or is_end[-1], "A sample has the wrong length.")


def require_possible_tokens(prompt: list[int], ids: list[int], logits: Tensor, sampling: Sampling) -> None:
    """None of `ids` may be one that `sampling` filters out of `logits` [completion tokens, vocabulary]."""
    for index, token in enumerate(ids):
        probs = expected_probs(logits[index], prompt + ids[:index], sampling)
        require(probs[token] > 0, f"A token was drawn that {sampling} rules out: are the weights stale?")


def require_same(found: Completion, expected: Completion, what: str) -> None:
    """`found`, which a message calls `what`, has to be the sample that `generate` gave as `expected`."""
    has_same_tokens = (found.ids, found.finished) == (expected.ids, expected.finished)
    require(has_same_tokens, f"{what} differs from what `generate` gives for the same context and seed.")
    error = max(abs(a - b) for a, b in zip(found.sampling_logps, expected.sampling_logps, strict=True))
    has_same_logps = error < TOLERANCE and found.untempered == expected.untempered
    require(has_same_logps, f"{what} has log-probs that are off by {error:.2g}: is a cache stale?")


def logprob_error(completion: Completion, logits: Tensor, sampling: Sampling) -> float:
    """The largest difference between the Rollout's log-probs and those from the policy's `logits`."""
    temperature = 1 if completion.untempered else sampling.temperature
    logps = (logits / temperature).log_softmax(-1)  # [completion tokens, vocabulary]
    expected = logps[range(len(completion.ids)), completion.ids]
    return float((expected - torch.tensor(completion.sampling_logps)).abs().max())


def are_drawn_from(tokens: list[int], probs: Tensor, max_z_score: float) -> bool:
    """Whether each token's count is within `max_z_score` standard deviations of what `probs` [vocabulary] predict."""
    drawn = Counter(tokens)
    counts = torch.tensor([drawn[token] for token in range(len(probs))])
    expected_counts = probs * len(tokens)
    z_scores = ((counts - expected_counts).abs() - 1) / expected_counts.clamp(min=1e-9).sqrt()
    drew_excluded_token = counts[expected_counts == 0].any()
    return bool(z_scores.max() < max_z_score and not drew_excluded_token)


def texts_so_far(tokenizer: Any, ids: list[int]) -> list[str]:
    """The text after each of `ids`. It stays as it was while its last character is incomplete."""
    texts = [""]
    for count in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False)
        texts.append(texts[-1] if text.endswith("\N{REPLACEMENT CHARACTER}") else text)
    return texts[1:]
