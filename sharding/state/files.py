"""Tensors as flat pieces in safetensors files. A piece's key is `name@start`, and any layout can read any other's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sharding.errors import UserError, first_line
from sharding.launch.ranks import Ranks
from sharding.models import saving
from sharding.models.placement import Piece


def own_share(pieces: Mapping[str, Piece], ranks: Ranks) -> dict[str, Piece]:
    """Of the pieces that several ranks hold, each goes to the one that has least so far."""
    holders = defaultdict(list)
    for rank, held in enumerate(ranks.gather([(name, x.start, x.values.numel()) for name, x in pieces.items()])):
        for piece in held:
            holders[piece].append(rank)
    loads, own = [0] * ranks.size, {}
    for (name, _, size), candidates in holders.items():
        owner = min(candidates, key=loads.__getitem__)
        loads[owner] += size
        if size and owner == ranks.rank:
            own[name] = pieces[name]
    return own


def write_pieces(pieces: Mapping[str, Piece], folder: Path, rank: int) -> list[Path]:
    flat = ((f"{name}@{x.start}", x.values.detach().to("cpu", copy=True).reshape(-1)) for name, x in pieces.items())
    files: list[Path] = []
    for held in saving.buckets(flat, saving.FILE_BYTES):
        files.append(folder / f"tensors-{rank:05}-{len(files):03}.safetensors")
        save_file(held, files[-1])
    return files


class Stored:
    """The tensors in these files, which are read only where they are asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._pieces: dict[str, list[tuple[int, int, Path]]] = defaultdict(list)
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is no dict)
                        name, _, start = key.rpartition("@")
                        self._pieces[name].append((int(start), int(start) + file.get_slice(key).get_shape()[0], path))
            except (OSError, ValueError, SafetensorError) as error:
                raise UserError(f"{path} is damaged: {first_line(error)}. Use another checkpoint.") from error

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    @torch.no_grad()
    def read_into(self, name: str, piece: Piece) -> Tensor:
        flat, filled = torch.empty(piece.values.numel(), dtype=piece.values.dtype), 0
        for start, end, path in self._pieces.get(name, ()):
            low, high = max(start, piece.start), min(end, piece.start + len(flat))
            if low < high:
                with safe_open(path, "pt") as file:
                    part = file.get_slice(f"{name}@{start}")[low - start : high - start]
                    flat[low - piece.start : high - piece.start] = part
                filled += high - low
        if filled != len(flat):
            raise UserError(f"The checkpoint does not hold all of {name}. Use another checkpoint.")
        return piece.values.copy_(flat.view(piece.values.shape))
