"""The plain layout: each completion with its own copy of the prompt, in a row of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from rollout.groups import Group
from sharding.launch.transfers import upload


class Padded:
    """Padding goes on the right, where no causal model can see it, whatever its layers or position encoding."""

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        rows = [(group.prompt_ids, completion.ids) for group in groups for completion in group.completions]
        width = max(group.length for group in groups)
        ids, mask = [], []
        predictors: list[int] = []
        for row, (prompt, completion) in enumerate(rows):
            length = len(prompt) + len(completion)
            ids.append(prompt + completion + completion[-1:] * (width - length))
            mask.append([1] * length + [0] * (width - length))
            predictors.extend(range(row * width + len(prompt) - 1, row * width + length - 1))
        self.ids = upload(ids, device)  # [sequences, width]
        self.mask = upload(mask, device)
        self.predictors = upload(predictors, device)  # [completion tokens], into the flattened rows

    def forward(self, lm: Any, **options: Any) -> Any:
        return lm(input_ids=self.ids, attention_mask=self.mask, use_cache=False, **options)
