"""The Rollout interface."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rollout.groups import Completion
from rollout.options import Options

if TYPE_CHECKING:
    from sharding import Sharder


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """In vLLM's order: repetition penalty, temperature, min-p, top-k, top-p. The defaults change nothing."""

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

    @property
    def cost(self) -> int:
        return len(self.prompt_ids) + len(self.seeds) * self.max_tokens


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a Rollout is made from."""

    sharder: Sharder  # with its `ranks`, and after `check` also its `policy` and the `stream()` of its weights
    config: Any  # the model's
    options: Options
    sampling: Sampling  # the run's usual settings
    longest: int  # the most tokens in a prompt and a completion
    output_dir: Path
    end_tokens: Collection[int] = ()  # known after `check`
    longest_prompt: int = 0


class Rollout(ABC):
    """Samples from the policy. Token ids go in and come out. `python -m rollout.conformance` checks one.

    Every rank makes the same calls in order, and `generate` gets that rank's share, which may be empty.
    """

    foreign: ClassVar[bool] = True  # it has its own copy of the weights, so its log-probs are checked and corrected
    # Only the first rank calls `generate`, with all requests. It uses neither policy nor ranks, so a thread may too.
    remote: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @classmethod
    def check(cls, setup: Setup) -> None:
        """Raise UserError for what cannot work. This comes before any weights are loaded."""
        return

    @abstractmethod
    def sync(self) -> None:
        """Take the policy's present weights, and forget all that came from earlier ones."""

    def sleep(self) -> bool:
        """Give memory back until the next `sync`, and say whether that is now needed."""
        return False

    def close(self) -> None:
        """Let go of everything. It involves no other rank."""
        return

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """For each request, its completions with `ids`, `finished` and `sampling_logps` set.

        A completion keeps its end token, and does not depend on what else is sampled with it. If the model's logits
        are not finite, the completion ends there with a NaN log-prob.
        """


def sample_seed(seed: int, step: int, position: int, index: int) -> int:
    """The seed of one sample's own random stream."""
    return int.from_bytes(hashlib.sha256(f"{seed} {step} {position} {index}".encode()).digest()[:8]) >> 1
