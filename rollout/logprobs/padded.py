"""The padded layout: one row for each completion, with its own copy of the prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.groups import Group
from sharding import upload


class PaddedBatch:
    """The model's inputs for some groups in the padded layout.

    Padding goes on the right, where it cannot affect a causal model, whatever its layers or position encoding.

    Attributes:
        ids: The token ids, [sequences, width].
        attention_mask: 1 for a token and 0 for padding, [sequences, width].
        logit_indices: For each completion token, the index in the flattened rows whose logits predict it. With
            `after_token`, it is the token's own index. They are on the host.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device, after_token: bool = False) -> None:
        sequences = [(group.prompt_ids, c.ids_array) for group in groups for c in group.completions]
        width = max(group.length for group in groups)
        ids = np.empty((len(sequences), width), np.int64)
        attention_mask = np.zeros_like(ids)
        logit_indices = []
        for row, (prompt, completion) in enumerate(sequences):
            length = len(prompt) + len(completion)
            ids[row, : len(prompt)] = prompt
            ids[row, len(prompt) : length] = completion
            ids[row, length:] = ids[row, length - 1]  # any valid id serves as padding
            attention_mask[row, :length] = 1
            first_token = row * width + len(prompt)
            first_index = first_token if after_token else first_token - 1
            logit_indices.append(np.arange(first_index, first_index + len(completion)))
        self.ids = upload(ids, device)
        self.attention_mask = upload(attention_mask, device)
        self.logit_indices = np.concatenate(logit_indices)

    def forward(self, lm: Any, **options: Any) -> Any:
        """Run the model on the batch. `options` go to its forward."""
        return lm(input_ids=self.ids, attention_mask=self.attention_mask, use_cache=False, **options)
