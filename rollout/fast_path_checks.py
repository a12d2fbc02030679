"""Helpers for the start-up checks: a fast path is used only after it has reproduced the model's own forward pass.

A probe is a small batch of random tokens, the same in every run and rank, on which the two are compared.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.attention_hook import FastPathUnsupported
from rollout.groups import Completion, Group
from rollout.logprobs.scalar_head import scalar_outputs
from sharding import first_line
from sharding.models.lora import is_classifier


def _random_token_source(lm: Any) -> Callable[[int], list[int]]:
    """A function that draws a given number of token ids, from a fixed seed."""
    stop = min(lm.config.get_text_config().vocab_size, 1000)
    start = stop // 2  # special tokens tend to have the lowest ids
    rng = random.Random(0)

    def random_tokens(count: int) -> list[int]:
        return [rng.randrange(start, stop) for _ in range(count)]

    return random_tokens


def probe_groups(lm: Any) -> list[Group]:
    """Two small groups of random tokens, whose prompts and completions differ in length."""
    random_tokens = _random_token_source(lm)
    groups = []
    for prompt_length in (6, 3):
        prompt = random_tokens(prompt_length)
        completions = [Completion(random_tokens(length)) for length in (4, 2)]
        groups.append(Group(prompt, completions))
    return groups


def probe_groups_with_shared_prefix(lm: Any) -> list[Group]:
    """Two groups of random tokens whose prompts have a common prefix, long enough for packing to share it."""
    random_tokens = _random_token_source(lm)
    prefix = random_tokens(16)
    groups = []
    for suffix_length in (1, 4):
        prompt = prefix + random_tokens(suffix_length)
        completions = [Completion(random_tokens(suffix_length + 5)) for _ in range(2)]
        groups.append(Group(prompt, completions))
    return groups


def plain_logps(lm: Any, groups: Sequence[Group]) -> Tensor:
    """The log-probs [completion tokens] that a fast path has to match, from an ordinary pass over each sequence.

    For a model with a scalar head, they are its outputs before each token.
    """
    completion_logps = []
    for group in groups:
        for completion in group.completions:
            ids = torch.tensor([group.prompt_ids + completion.ids], device=lm.device)
            completion_logps.append(_sequence_logps(lm, ids)[-len(completion.ids) :])
    return torch.cat(completion_logps)


def _sequence_logps(lm: Any, ids: Tensor) -> Tensor:
    """From [1, tokens] to [tokens - 1]."""
    if is_classifier(lm):
        outputs, _ = scalar_outputs(lm, lambda: lm(input_ids=ids, use_cache=False))
        return outputs[:-1]
    all_logps = lm(input_ids=ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return all_logps.gather(-1, ids[0, 1:, None])[:, 0]


def require_close(logps: Tensor, expected: Tensor) -> None:
    """Raise FastPathUnsupported unless `logps` equal `expected` up to float32 rounding."""
    error = float((logps - expected).abs().max())
    # Relative to their spread, since an untrained model's log-probs are all alike, right or wrong.
    tolerance = 2e-4 * float(expected.std()) + 5e-6
    if not error <= tolerance:  # NaN fails too
        raise FastPathUnsupported(f"its log-probs were off by {error:.1g}")


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference, divided by the norm of `expected`."""
    return float((found.float() - expected.float()).norm() / (expected.float().norm() + 1e-12))


def failure_reason(check: Callable[[], object]) -> str | None:
    """Run `check` without gradients, and return a clause that says why it failed, or None if it passed.

    A model that a fast path does not suit may fail in any way, so every exception but running out of memory counts.
    """
    try:
        with torch.no_grad():
            check()
    except torch.OutOfMemoryError:
        raise
    except FastPathUnsupported as error:
        return str(error)
    except Exception as error:
        return f"it raised {type(error).__name__}: {first_line(error)}"
    return None
