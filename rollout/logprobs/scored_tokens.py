"""Which completion tokens go through the LM head. An environment's tokens are most of an episode, and need no score."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.groups import Completion, Group, completions_of
from sharding import upload


class ScoredTokens:
    """The tokens of some groups that are scored: in an episode those of its mask, and in any other completion all.

    Attributes:
        count: How many they are.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        completions = completions_of(groups)
        self._all_tokens = sum(completion.length for completion in completions)
        self._device = device
        self._indices: NDArray[np.int64] | None = None
        self.count = self._all_tokens
        if any(map(_skips_tokens, completions)):
            is_scored = [
                completion.mask_array if _skips_tokens(completion) else np.ones(completion.length, np.bool_)
                for completion in completions
            ]
            self._indices = np.flatnonzero(np.concatenate(is_scored))
            self.count = len(self._indices)

    def select(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """From [completion tokens] to [scored tokens]."""
        return values if self._indices is None else values[self._indices]

    def expand(self, scores: Tensor) -> Tensor:
        """From [scored tokens, columns] to [completion tokens, columns], with zeros for the other tokens."""
        if self._indices is None:
            return scores
        indices = upload(self._indices, self._device)
        return scores.new_zeros(self._all_tokens, scores.shape[1]).index_copy(0, indices, scores)


def _skips_tokens(completion: Completion) -> bool:
    # An episode with an empty mask is scored in full, so that no pass leaves a sharded head without tokens.
    return completion.episode is not None and completion.trained_tokens > 0
