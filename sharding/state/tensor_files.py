"""A checkpoint's tensor files: flat shards in safetensors files, so that any layout can read what any other wrote.

A shard's key is `name@start`, where `start` is its offset in the flattened tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sharding.distributed.ranks import Ranks
from sharding.errors import UserError, first_line
from sharding.models.placement import Piece
from sharding.state import save_pretrained


def deduplicate_shards(shards: Mapping[str, Piece], ranks: Ranks) -> dict[str, Piece]:
    """Those of this rank's `shards` that it is responsible for. Every rank calls this at once.

    A shard that several ranks hold goes to the one that has been given the fewest values so far. Empty ones go to none.
    """
    own_ranges = [(name, shard.start, shard.values.numel()) for name, shard in shards.items()]
    holders_by_range = defaultdict(list)
    for rank, ranges in enumerate(ranks.gather(own_ranges)):
        for shard_range in ranges:
            holders_by_range[shard_range].append(rank)

    load_by_rank = [0] * ranks.size
    assigned = {}
    for (name, _, size), holders in holders_by_range.items():
        owner = min(holders, key=lambda rank: load_by_rank[rank])
        load_by_rank[owner] += size
        if size and owner == ranks.rank:
            assigned[name] = shards[name]
    return assigned


def write_shards(shards: Mapping[str, Piece], folder: Path, rank: int) -> list[Path]:
    """Write `shards` into `folder`, in files whose names include `rank`, and return the files."""

    def flat_host_copies() -> Iterator[tuple[str, Tensor]]:
        for name, shard in shards.items():
            yield f"{name}@{shard.start}", shard.values.detach().to("cpu", copy=True).reshape(-1)

    files = []
    for index, bucket in enumerate(save_pretrained.buckets(flat_host_copies(), save_pretrained.FILE_BYTES)):
        path = folder / f"tensors-{rank:05}-{index:03}.safetensors"
        save_file(bucket, path)
        files.append(path)
    return files


class _StoredShard(NamedTuple):
    """The range [start, end) of a flattened tensor, and the file that holds it."""

    start: int
    end: int
    path: Path


class TensorFiles:
    """An index of the shards in `files`. Values are read from disk only when they are asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._shards: dict[str, list[_StoredShard]] = defaultdict(list)
        for path in files:
            try:
                self._index_file(path)
            except (OSError, ValueError, SafetensorError) as error:
                raise UserError(f"{path} is damaged: {first_line(error)}. Use another checkpoint.") from error

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    @torch.no_grad()
    def read_into(self, name: str, piece: Piece) -> Tensor:
        """Fill `piece` with its range of the tensor `name`, from all stored shards that overlap it, and return it."""
        flat = torch.empty(piece.values.numel(), dtype=piece.values.dtype)
        piece_end = piece.start + len(flat)
        filled_count = 0
        for stored in self._shards.get(name, ()):
            overlap_start = max(stored.start, piece.start)
            overlap_end = min(stored.end, piece_end)
            if overlap_start >= overlap_end:
                continue
            source = slice(overlap_start - stored.start, overlap_end - stored.start)
            destination = slice(overlap_start - piece.start, overlap_end - piece.start)
            with safe_open(stored.path, "pt") as file:
                flat[destination] = file.get_slice(f"{name}@{stored.start}")[source]
            filled_count += overlap_end - overlap_start
        if filled_count != len(flat):
            raise UserError(f"The checkpoint does not hold all of {name}. Use another checkpoint.")
        return piece.values.copy_(flat.view(piece.values.shape))

    def _index_file(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                name, _, start_text = key.rpartition("@")
                start = int(start_text)
                length = file.get_slice(key).get_shape()[0]
                self._shards[name].append(_StoredShard(start, start + length, path))
