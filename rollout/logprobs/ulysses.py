"""Sequence parallelism by DeepSpeed-Ulysses' method (arXiv 2309.14509), over the packed layout.

Each rank runs the model on its own slice of the packed row. Only attention needs other tokens: an all-to-all before it
gives each rank all tokens for some of the heads, and one after it gives each its own tokens for all heads again.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor, nn

from rollout import attention_hook
from rollout.attention_hook import AttentionMaskSpec, AttentionScaling, FastPathUnsupported
from rollout.logprobs.packed import PackedBatch
from sharding import SequenceParallelGroup, upload


class HeadShare(NamedTuple):
    """The heads whose attention one rank computes.

    Attributes:
        query_heads: Its query heads. Each belongs to one rank.
        key_heads: The key-value heads that those attend to. Several ranks may need the same one.
        query_blocks: The numbers of query heads in its calls of the attention kernel. A kernel needs equally many for
            each key head, but a rank may have only some of its first and last key head's. It then makes up to 3 calls.
        key_blocks: The numbers of key heads in those calls.
    """

    query_heads: range
    key_heads: range
    query_blocks: list[int]
    key_blocks: list[int]


@cache
def split_heads(query_heads: int, key_heads: int, ranks: int) -> list[HeadShare]:
    """Each rank's share. The numbers of query heads differ by at most one."""
    if query_heads < ranks:
        raise FastPathUnsupported(f"a layer has {query_heads} attention heads, fewer than the {ranks} ranks")
    queries_per_key = query_heads // key_heads
    counts = [len(heads) for heads in np.array_split(range(query_heads), ranks)]
    shares = []
    for start, stop in pairwise(accumulate(counts, initial=0)):
        served = Counter(head // queries_per_key for head in range(start, stop))  # query heads, by key head
        key_blocks = []
        query_blocks = []
        for count, equal_heads in groupby(served.values()):
            key_blocks.append(len(list(equal_heads)))
            query_blocks.append(count * key_blocks[-1])
        shares.append(HeadShare(range(start, stop), range(min(served), max(served) + 1), query_blocks, key_blocks))
    return shares


class UlyssesBatch:
    """This rank's slice of a `PackedBatch`. It is an `AttentionLayout`.

    The row is padded at its end to a multiple of the ranks. Attention never sees the padding.

    Args:
        row: The whole row, which every rank of `group` has.
        group: The ranks that share it.
    """

    def __init__(self, row: PackedBatch, group: SequenceParallelGroup) -> None:
        self._row = row
        self._group = group
        self._slice_length = math.ceil(len(row.ids) / group.size)
        self._padding = self._slice_length * group.size - len(row.ids)

    def forward(self, lm: Any, **options: Any) -> Any:
        """Run the model on this rank's tokens. `options` go to its forward."""
        ids = self._own_slice(self._row.ids)
        positions = self._own_slice(self._row.positions)
        return attention_hook.forward(lm, self, ids, positions, **options)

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
        shares = split_heads(query.shape[1], key.shape[1], self._group.size)
        query_heads = [share.query_heads for share in shares]
        key_heads = [share.key_heads for share in shares]

        query = self._gather_tokens(query, query_heads)
        key = self._gather_tokens(key, key_heads)
        value = self._gather_tokens(value, key_heads)
        key, value = self._row.with_cached(module, key, value)

        own = shares[self._group.rank]
        if len(own.key_blocks) == 1:
            output = self._row.kernel(self._row, query, key, value, mask_spec, scaling)
        else:
            queries = query.split(own.query_blocks, dim=1)
            blocks = zip(queries, key.split(own.key_blocks, dim=1), value.split(own.key_blocks, dim=1), strict=True)
            output = torch.cat([self._row.kernel(self._row, *block, mask_spec, scaling) for block in blocks], dim=2)
        return self._gather_heads(output, query_heads)

    def split_scoring(self, logit_indices: NDArray[np.int64]) -> ScoringShare:
        """Which of the tokens that are scored at `logit_indices` of the whole row fall to this rank."""
        return ScoringShare(logit_indices, self._slice_length, self._group, self._row.ids.device)

    def _own_slice(self, values: Tensor) -> Tensor:
        padded = torch.cat([values, values[-1:].expand(self._padding)])  # any valid value serves as padding
        return padded.view(self._group.size, self._slice_length)[self._group.rank]

    def _gather_tokens(self, states: Tensor, heads_by_rank: list[range]) -> Tensor:
        """From [1, all heads, own tokens, dim] to [1, own heads, all tokens, dim]."""
        ranks = self._group.size
        own_heads = len(heads_by_rank[self._group.rank])
        # A head that goes to several ranks gets the sum of their gradients.
        sent = torch.cat([states[0, heads.start : heads.stop] for heads in heads_by_rank])
        received = self._group.all_to_all(sent, [len(heads) for heads in heads_by_rank], [own_heads] * ranks)
        padded = rearrange(received, "(rank head) token dim -> 1 (rank token) head dim", rank=ranks)
        return padded[:, : len(self._row.ids)].transpose(1, 2)

    def _gather_heads(self, output: Tensor, heads_by_rank: list[range]) -> Tensor:
        """From [1, all tokens, own heads, dim] to [1, own tokens, all heads, dim]."""
        ranks = self._group.size
        own_heads = output.shape[2]
        padded = nn.functional.pad(output, (0, 0, 0, 0, 0, self._padding)) if self._padding else output
        sent = rearrange(padded, "1 (rank token) head dim -> (rank head) token dim", rank=ranks)
        received = self._group.all_to_all(sent, [own_heads] * ranks, [len(heads) for heads in heads_by_rank])
        return received.transpose(0, 1)[None].contiguous()


class ScoringShare:
    """The scored tokens whose logits come from this rank's slice of the row, and how all ranks' scores are joined.

    Args:
        logit_indices: For each scored token, the index in the whole row whose logits predict it.
        slice_length: The tokens in each rank's slice.
        group: The ranks that share the row.
        device: Where the scores are.

    Attributes:
        tokens: The indices of this rank's among the scored tokens. A rank that has none gets one dummy token, so that
            its LM head, which may be sharded, runs like the other ranks'.
        logit_indices: For each of them, the index in this rank's slice whose logits predict it.
    """

    def __init__(
        self, logit_indices: NDArray[np.int64], slice_length: int, group: SequenceParallelGroup, device: torch.device
    ) -> None:
        owners, indices_in_slice = np.divmod(logit_indices, slice_length)
        own_tokens = np.flatnonzero(owners == group.rank)
        self.tokens = own_tokens if len(own_tokens) else np.array([0])
        self.logit_indices = indices_in_slice[self.tokens]

        # Every completion's first token is scored at the prompt's end, so the ranks' tokens are not in order.
        gathered_order = np.argsort(owners, kind="stable")
        self._places_in_gathered = upload(np.argsort(gathered_order), device)
        self._counts = np.bincount(owners, minlength=group.size).tolist()
        self._group = group

    def gather(self, scores: Tensor) -> Tensor:
        """From [own scored tokens, columns] to [scored tokens, columns], the same in every rank of the group."""
        without_dummy = scores[: self._counts[self._group.rank]]
        return self._group.all_gather(without_dummy, self._counts).index_select(0, self._places_in_gathered)
