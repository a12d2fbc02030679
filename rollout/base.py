"""The Rollout interface."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from rollout.groups import Completion


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in this order: repetition penalty, temperature, top-k, top-p, min-p. The defaults change nothing."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Request:
    """One prompt, and a completion for each of `seeds`. A seed of None asks for the greedy completion."""

    prompt_ids: list[int]
    seeds: list[int | None]
    max_tokens: int


class Rollout(ABC):
    """Samples from the policy as it is now. Token ids go in and come out."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """For each request, its completions with `ids`, `finished` and `sampling_logps` set.

        A completion keeps its end token, and does not depend on what else is sampled with it. If the model's logits
        are not finite, the completion ends there with a NaN log-prob.
        """


def sample_seed(seed: int, step: int, position: int, index: int) -> int:
    """The seed of one sample's own random stream."""
    return int.from_bytes(hashlib.sha256(f"{seed} {step} {position} {index}".encode()).digest()[:8]) >> 1
