"""Start-up checks: a short cut is taken only after it has reproduced the model's own forward pass."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.attention import Unsupported
from rollout.groups import Completion, Group
from sharding.errors import first_line


def _random_tokens(lm: Any) -> Callable[[int], list[int]]:
    size, stream = min(lm.config.get_text_config().vocab_size, 1000), random.Random(0)
    return lambda count: [stream.randrange(size // 2, size) for _ in range(count)]  # special tokens tend to come first


def probe_groups(lm: Any) -> list[Group]:
    """Two small groups of random tokens, with unequal lengths."""
    tokens = _random_tokens(lm)
    return [Group(tokens(prompt), [Completion(tokens(4)), Completion(tokens(2))]) for prompt in (6, 3)]


def probe_tree(lm: Any) -> list[Group]:
    """A micro-batch whose prompts share a start."""
    tokens = _random_tokens(lm)
    start = tokens(16)
    return [Group(start + tokens(n), [Completion(tokens(n + 5)) for _ in range(2)]) for n in (1, 4)]


def plain_logps(lm: Any, groups: Sequence[Group]) -> Tensor:
    """[completion tokens], from one ordinary forward pass for each sequence."""
    logps = []
    for group in groups:
        for completion in group.completions:
            ids = torch.tensor([group.prompt_ids + completion.ids], device=lm.device)
            every = lm(input_ids=ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
            logps.append(every.gather(-1, ids[0, 1:, None])[-len(completion.ids) :, 0])
    return torch.cat(logps)


def require_close(logps: Tensor, expected: Tensor) -> None:
    # Relative to their spread, since an untrained model's log-probs are all alike, right or wrong.
    error = float((logps - expected).abs().max())
    if not error <= 2e-4 * float(expected.std()) + 5e-6:
        raise Unsupported(f"its log-probs were off by {error:.1g}")


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / (expected.float().norm() + 1e-12))


def objection(check: Callable[[], object]) -> str | None:
    """Why `check` failed, or None if it passed. A model that a short cut does not suit may fail in any way."""
    try:
        with torch.no_grad():
            check()
    except torch.OutOfMemoryError:
        raise
    except Unsupported as error:
        return str(error)
    except Exception as error:
        return f"it raised {type(error).__name__}: {first_line(error)}"
    return None
