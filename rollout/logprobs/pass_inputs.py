"""The inputs of one forward pass in this rank: a batch in some layout, and the tokens that it scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.groups import Group, completions_of
from rollout.logprobs.packed import PackedBatch
from rollout.logprobs.padded import PaddedBatch
from rollout.logprobs.scored_tokens import ScoredTokens
from rollout.logprobs.ulysses import ScoringShare, UlyssesBatch
from sharding import SequenceParallelGroup, upload


class PassInputs:
    """What the model and its head get for `groups`, which `batch` lays out.

    With a `sequence_group`, they are only this rank's share of that batch.

    Attributes:
        logit_indices: For each token that this rank scores, the index in the flattened input whose logits predict it.
        targets: The ids of those tokens.
    """

    def __init__(
        self,
        batch: PackedBatch | PaddedBatch,
        groups: Sequence[Group],
        device: torch.device,
        sequence_group: SequenceParallelGroup | None,
    ) -> None:
        scored = ScoredTokens(groups, device)
        logit_indices = scored.select(batch.logit_indices)
        ids = np.concatenate([completion.ids_array for completion in completions_of(groups)], dtype=np.int64)
        targets = scored.select(ids)

        self._batch: PackedBatch | PaddedBatch | UlyssesBatch = batch
        self._share: ScoringShare | None = None
        if sequence_group:
            assert isinstance(batch, PackedBatch)
            self._batch = UlyssesBatch(batch, sequence_group)
            self._share = self._batch.split_scoring(logit_indices)
            logit_indices = self._share.logit_indices
            targets = targets[self._share.tokens]
        self.logit_indices = upload(logit_indices, device)
        self.targets = upload(targets, device)

    def forward(self, lm: Any, **options: Any) -> Any:
        """Run the model. `options` go to its forward."""
        return self._batch.forward(lm, **options)

    def all_scores(self, scores: Tensor) -> Tensor:
        """From the `scores` of this rank's `targets` to those of all scored tokens, [scored tokens, columns]."""
        return self._share.gather(scores) if self._share else scores
