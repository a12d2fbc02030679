"""The packed layout: a micro-batch as one row of tokens, with no padding and with each prompt only once.

    shared prefix | rest of prompt 1 | completion 1a | completion 1b | rest of prompt 2 | completion 2a | ...

Each of these is a segment, and the segments form a tree: a completion's parent is its prompt, and a prompt's parent is
the prefix that all prompts share. A token attends to its segment's ancestors, and causally within its own segment.

If a `PromptCache` holds the prefix, it is in the row of keys but not in that of queries. Segments count in the former.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollout import attention_hook
from rollout.attention_hook import AttentionMaskSpec, AttentionScaling
from rollout.groups import Group
from sharding import upload

MIN_SHARED_PREFIX = 16  # tokens. Sharing fewer saves less than the extra segment costs


def shared_prefix(prompts: Sequence[list[int]]) -> int:
    """The length of the prefix that is computed once for all `prompts`, such as a system prompt or few-shot examples.

    It is 0 if the prefix is too short to be worth sharing. Every prompt keeps at least one token of its own.
    """
    if len(prompts) < 2:
        return 0
    # What the first and the last in sorted order share, all of them share.
    first = min(prompts)
    last = max(prompts)
    limit = min(map(len, prompts)) - 1
    length = next((index for index in range(limit) if first[index] != last[index]), limit)
    return length if length >= MIN_SHARED_PREFIX else 0


@dataclass
class Segment:
    """Consecutive tokens of the packed row: the shared prefix, the rest of a prompt, or a completion.

    Attributes:
        start: The index of its first token in the row.
        stop: The index after its last token.
        descendants_stop: Its descendants are the tokens from `stop` up to this index.
        ancestors_and_self: The indices in `PackedBatch.segments` of the segments that it attends to, in order.
    """

    start: int
    stop: int
    descendants_stop: int
    ancestors_and_self: list[int]


# One layer's attention over a packed row. It takes query, key and value as [1, heads, tokens, dim], and returns
# [1, tokens, heads, dim]. The keys and values start with `PackedBatch.cached_length` tokens that have no query.
PackedKernel = Callable[["PackedBatch", Tensor, Tensor, Tensor, AttentionMaskSpec, AttentionScaling], Tensor]
# From a layer's attention module, keys and values to the keys and values that it attends to. See `PromptCache`.
KeyValueHook = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]


def by_segment(
    batch: PackedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_spec: AttentionMaskSpec,
    scaling: AttentionScaling,
) -> Tensor:
    """The fallback PackedKernel, for any device and mask. Each segment attends to a copy of its ancestors' keys."""
    # A split has one backward pass, whereas each slice would have its own over the full row.
    queries = query.split([segment.stop - segment.start for segment in batch.query_segments], dim=2)
    keys = key.split(batch.segment_lengths, dim=2)
    values = value.split(batch.segment_lengths, dim=2)
    outputs = []
    for segment, segment_query in zip(batch.query_segments, queries, strict=True):
        context_key = _concatenate_tokens([keys[index] for index in segment.ancestors_and_self])
        context_value = _concatenate_tokens([values[index] for index in segment.ancestors_and_self])
        length = segment_query.shape[2]
        first_position = context_key.shape[2] - length
        mask = _segment_mask(mask_spec, first_position, length, like=context_value)
        output = attention_hook.dense_attention(segment_query, context_key, context_value, mask, scaling)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _concatenate_tokens(tensors: list[Tensor]) -> Tensor:
    """Concatenate tensors of [1, heads, tokens, dim] along the tokens. A single one is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=2)


def _segment_mask(mask_spec: AttentionMaskSpec, first_position: int, length: int, like: Tensor) -> Tensor | None:
    """A segment's additive mask [length, first_position + length], or None if that is the square causal mask."""
    if first_position == 0 and mask_spec.is_causal:
        return None
    if (first_position, length) not in mask_spec.cache:
        positions = torch.arange(first_position + length, device=like.device)
        allowed = mask_spec.allowed(positions[first_position:, None], positions)
        mask_spec.cache[first_position, length] = attention_hook.additive_mask(allowed, like.dtype)
    return mask_spec.cache[first_position, length]


class PackedBatch:
    """The model's inputs for some groups in the packed layout. It is an `AttentionLayout`.

    A completion's last token is predicted but predicts nothing, so it is left out of the row. With `after_token`
    it is there, and `logit_indices` point at the completion tokens themselves.

    With a `cached_length`, so many tokens at the start of every prompt are left out too. `key_value_hook` then has to
    put their keys and values before each layer's own.

    Attributes:
        kernel: What computes the attention.
        segments: All segments in the order of the row, in which each comes before its descendants.
        query_segments: Those that the model computes: all but a cached prefix.
        prompt_segments: For each group, the segment with which its prompt ends.
        segment_lengths: The number of tokens in each segment.
        ids: The token ids, [tokens].
        positions: Each token's position in its own sequence, [tokens].
        logit_indices: For each completion token, the index in `ids` whose logits predict it. They are on the host.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        device: torch.device,
        kernel: PackedKernel = by_segment,
        after_token: bool = False,
        cached_length: int = 0,
        key_value_hook: KeyValueHook | None = None,
    ) -> None:
        self.kernel = kernel
        self.cached_length = cached_length
        self._key_value_hook = key_value_hook
        self.segments: list[Segment] = []
        self.prompt_segments: list[Segment] = []
        ids: list[NDArray[np.integer]] = []  # these three are in pieces
        positions: list[NDArray[np.integer]] = []
        logit_indices = [np.arange(0)]

        def row_length() -> int:
            return self.segments[-1].stop if self.segments else 0

        def add_segment(tokens: list[int] | NDArray[np.int32], first_position: int, ancestors: list[int]) -> list[int]:
            """Append a segment, unless it is empty. Returns the ancestors of a segment that continues it."""
            if len(tokens) == 0:
                return ancestors
            start = row_length()
            stop = start + len(tokens)
            ids.append(np.asarray(tokens))
            positions.append(np.arange(first_position, first_position + len(tokens)))
            ancestors_and_self = [*ancestors, len(self.segments)]
            self.segments.append(Segment(start, stop, descendants_stop=stop, ancestors_and_self=ancestors_and_self))
            for index in ancestors:
                self.segments[index].descendants_stop = stop
            return ancestors_and_self

        prefix_length = cached_length or shared_prefix([group.prompt_ids for group in groups])
        prompt_ancestors = add_segment(groups[0].prompt_ids[:prefix_length], 0, [])
        for group in groups:
            completion_ancestors = add_segment(group.prompt_ids[prefix_length:], prefix_length, prompt_ancestors)
            prompt_segment = self.segments[-1]
            self.prompt_segments.append(prompt_segment)
            for completion in group.completions:
                input_tokens = completion.ids_array if after_token else completion.ids_array[:-1]
                if not after_token:  # the prompt's last token predicts the first
                    logit_indices.append(np.array([prompt_segment.stop - 1]))
                logit_indices.append(row_length() + np.arange(len(input_tokens)))
                add_segment(input_tokens, len(group.prompt_ids), completion_ancestors)

        self.segment_lengths = [segment.stop - segment.start for segment in self.segments]
        self.query_segments = self.segments[1:] if cached_length else self.segments
        self.ids = upload(np.concatenate(ids, dtype=np.int64)[cached_length:], device)
        self.positions = upload(np.concatenate(positions)[cached_length:], device)
        self.logit_indices = np.concatenate(logit_indices) - cached_length

    @staticmethod
    def cost(groups: Sequence[Group]) -> int:
        """The number of tokens in `groups`, counting each prompt and the shared prefix once."""
        prompts = [group.prompt_ids for group in groups]
        prompt_tokens = sum(map(len, prompts)) - shared_prefix(prompts) * (len(prompts) - 1)
        completion_tokens = sum(completion.length for group in groups for completion in group.completions)
        return prompt_tokens + completion_tokens

    def query_slice(self, start: int, stop: int) -> slice:
        """Where the tokens from `start` to `stop`, as segments count them, are among the queries."""
        return slice(start - self.cached_length, stop - self.cached_length)

    def context_length(self, segment: Segment) -> int:
        """The number of tokens in `segment` and its ancestors."""
        return sum(self.segment_lengths[index] for index in segment.ancestors_and_self)

    def context_indices(self, segments: Sequence[Segment]) -> Tensor:
        """For each of `segments` in turn, the row indices of its ancestors' tokens and its own, in one flat tensor."""
        context = [self.segments[index] for segment in segments for index in segment.ancestors_and_self]
        indices = torch.cat([torch.arange(segment.start, segment.stop) for segment in context])
        return upload(indices, self.ids.device)

    def forward(self, lm: Any, **options: Any) -> Any:
        """Run the model on the row. `options` go to its forward."""
        return attention_hook.forward(lm, self, self.ids, self.positions, **options)

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_spec: AttentionMaskSpec,
        scaling: AttentionScaling,
    ) -> Tensor:
        """One layer's attention, as `AttentionLayout` describes it."""
        key, value = self.with_cached(module, key, value)
        return self.kernel(self, query, key, value, mask_spec, scaling)

    def with_cached(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values that `kernel` takes, from those that the attention `module` has computed."""
        return self._key_value_hook(module, key, value) if self._key_value_hook else (key, value)
