"""Sending sampled completions between ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rollout.groups import Completion

if TYPE_CHECKING:
    from sharding import Ranks


def share_samples(own: Mapping[int, list[Completion]], ranks: Ranks, with_tokens: bool) -> list[list[Completion]]:
    """The completions of all ranks' rows, in the order of the rows. This rank's are the objects that it has given.

    Args:
        own: The completions that this rank has sampled, by the index of their row in the whole batch.
        ranks: The run's processes, all of which make this call.
        with_tokens: Whether the other ranks' completions need their tokens and their text.
    """
    by_row = {index: row for of_rank in ranks.gather(dict(own)) for index, row in of_rank.items()} | dict(own)
    return [by_row[index] for index in sorted(by_row)]
