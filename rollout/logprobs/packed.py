"""Groups in one row with no padding: prompt, completion 1, completion 2, ..., next prompt, ..."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollout import attention
from rollout.attention import Reach, Scoring
from rollout.groups import Group


class Packed:
    """A prompt attends to itself, and each completion to its prompt and itself. Positions restart after the prompt.

    A completion's last token is predicted but predicts nothing, so it is not fed in.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        predictors: list[int] = []
        self.lengths: list[int] = []  # of each segment
        self.prompt_of: list[int] = []  # for each segment, its prompt's segment

        def add(tokens: list[int], start: int, prompt: int) -> None:
            if tokens:
                ids.extend(tokens)
                positions.extend(range(start, start + len(tokens)))
                self.lengths.append(len(tokens))
                self.prompt_of.append(prompt)

        for group in groups:
            prompt = len(self.lengths)
            add(group.prompt_ids, 0, prompt)
            prompt_end = len(ids) - 1
            for completion in group.completions:
                predictors += [prompt_end, *range(len(ids), len(ids) + len(completion.ids) - 1)]
                add(completion.ids[:-1], len(group.prompt_ids), prompt)

        self.ids = torch.tensor(ids, device=device)  # [row]
        self.positions = torch.tensor(positions, device=device)  # [row]
        # [completion tokens]: for each, the place in the row whose output predicts it
        self.predictors = torch.tensor(predictors, dtype=torch.long, device=device)

    def forward(self, lm: Any, **options: Any) -> Any:
        return attention.forward(lm, self, self.ids, self.positions, **options)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        # One split has one backward pass, where each slice would have its own over the whole row.
        queries, keys, values = (x.split(self.lengths, dim=2) for x in (query, key, value))
        outputs = []
        for segment, prompt in enumerate(self.prompt_of):
            key, value, start = keys[segment], values[segment], 0
            if segment != prompt:
                key, value = torch.cat([keys[prompt], key], dim=2), torch.cat([values[prompt], value], dim=2)
                start = self.lengths[prompt]
            mask = _mask(reach, start, self.lengths[segment], value)
            outputs.append(attention.attend(queries[segment], key, value, mask, scoring).transpose(1, 2))
        return torch.cat(outputs, dim=1)


def _mask(reach: Reach, start: int, length: int, like: Tensor) -> Tensor | None:
    """[length, start + length] for a segment that begins at position `start`, or None if it is plainly causal."""
    if start == 0 and reach.is_causal:
        return None
    if (start, length) not in reach.masks:
        positions = torch.arange(start + length, device=like.device)
        reach.masks[start, length] = attention.additive(reach.allowed(positions[start:, None], positions), like.dtype)
    return reach.masks[start, length]
