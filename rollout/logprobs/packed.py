"""Groups in one row with no padding: what all prompts start with, prompt, completion 1, completion 2, next prompt..."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout import attention
from rollout.attention import Reach, Scoring
from rollout.groups import Group
from sharding.launch.transfers import upload

SHORTEST_PREFIX = 16  # a shorter one saves less than one more segment costs


def shared_prefix(prompts: Sequence[list[int]]) -> int:
    """The tokens at the start of all these prompts that are computed once: a system prompt, or solved examples."""
    if len(prompts) < 2:
        return 0
    first, last, most = min(prompts), max(prompts), min(map(len, prompts)) - 1  # what these two share, all do
    length = next((index for index in range(most) if first[index] != last[index]), most)
    return length if length >= SHORTEST_PREFIX else 0


@dataclass
class Segment:
    """A run of the row. Its tokens see all of its ancestors', and its own up to themselves."""

    start: int
    stop: int
    reach: int  # its descendants are the row from `stop` up to here
    line: list[int]  # the indexes of its ancestors and of itself, in order


Kernel = Callable[["Packed", Tensor, Tensor, Tensor, Reach, Scoring], Tensor]


def by_segment(row: Packed, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
    """The plain kernel, for any device and rule. Each segment gets a copy of its ancestors' keys and values."""
    # One split has one backward pass, where each slice would have its own over the whole row.
    queries, keys, values = (x.split(row.lengths, dim=2) for x in (query, key, value))
    outputs = []
    for segment, query in zip(row.segments, queries, strict=True):
        key, value = (join([x[index] for index in segment.line]) for x in (keys, values))
        mask = _mask(reach, key.shape[2] - query.shape[2], query.shape[2], value)
        outputs.append(attention.attend(query, key, value, mask, scoring).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def join(parts: Sequence[Tensor]) -> Tensor:
    """Along the tokens of [1, heads, tokens, dim]."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=2)


class Packed:
    """A tree of segments, each before its descendants. A token's position is the one that it has in its own text.

    A completion's last token is predicted but predicts nothing, so it is not fed in.
    """

    def __init__(self, groups: Sequence[Group], device: torch.device, kernel: Kernel = by_segment) -> None:
        ids: list[int] = []
        positions: list[int] = []
        predictors: list[int] = []
        self.kernel = kernel
        self.segments: list[Segment] = []
        self.prompts: list[Segment] = []  # the last segment of each group's prompt

        def add(tokens: list[int], position: int, ancestors: list[int]) -> list[int]:
            if not tokens:
                return ancestors
            line, start = [*ancestors, len(self.segments)], len(ids)
            ids.extend(tokens)
            positions.extend(range(position, position + len(tokens)))
            self.segments.append(Segment(start, len(ids), len(ids), line))
            for index in ancestors:
                self.segments[index].reach = len(ids)
            return line

        shared = shared_prefix([group.prompt_ids for group in groups])
        root = add(groups[0].prompt_ids[:shared], 0, [])
        for group in groups:
            line = add(group.prompt_ids[shared:], shared, root)
            self.prompts.append(prompt := self.segments[-1])
            for completion in group.completions:
                predictors += [prompt.stop - 1, *range(len(ids), len(ids) + len(completion.ids) - 1)]
                add(completion.ids[:-1], len(group.prompt_ids), line)

        self.lengths = [segment.stop - segment.start for segment in self.segments]
        self.ids = upload(ids, device)  # [row]
        self.positions = upload(positions, device)  # [row]
        # [completion tokens]: for each, the place in the row whose output predicts it
        self.predictors = upload(predictors, device, torch.long)

    @staticmethod
    def cost(groups: Sequence[Group]) -> int:
        prompts = [group.prompt_ids for group in groups]
        answers = sum(len(completion.ids) for group in groups for completion in group.completions)
        return sum(map(len, prompts)) - shared_prefix(prompts) * (len(prompts) - 1) + answers

    def places_of_texts(self, segments: Sequence[Segment]) -> Tensor:
        """For each of the segments in turn, the places in the row of its ancestors' tokens and of its own."""
        runs = [self.segments[index] for segment in segments for index in segment.line]
        return upload(torch.cat([torch.arange(run.start, run.stop) for run in runs]), self.ids.device)

    def forward(self, lm: Any, **options: Any) -> Any:
        return attention.forward(lm, self, self.ids, self.positions, **options)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        return self.kernel(self, query, key, value, reach, scoring)


def _mask(reach: Reach, start: int, length: int, like: Tensor) -> Tensor | None:
    """[length, start + length] for a segment that begins at position `start`, or None if it is plainly causal."""
    if start == 0 and reach.is_causal:
        return None
    if (start, length) not in reach.masks:
        positions = torch.arange(start + length, device=like.device)
        reach.masks[start, length] = attention.additive(reach.allowed(positions[start:, None], positions), like.dtype)
    return reach.masks[start, length]
