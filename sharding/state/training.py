"""Which tensors a run needs to go on: trained weights, buffers, AdamW's moments and a moving reference."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sharding.base import Sharder
from sharding.models.loading import base_names
from sharding.models.model import Model
from sharding.models.optimizer import MOMENTS
from sharding.models.placement import Piece
from sharding.models.precision import checksum
from sharding.models.quantized import is_4bit
from sharding.models.saving import save_configs
from sharding.models.unplaced import bare
from sharding.state.files import Stored, own_share, write_pieces

PEFT_PREFIX = "base_model.model."  # which the stored names are without
T = TypeVar("T")


def _keyed(kind: str, pieces: Mapping[str, T]) -> dict[str, T]:
    return {f"{kind}/{name.removeprefix(PEFT_PREFIX)}": piece for name, piece in pieces.items()}


def _stored_names(policy: Model) -> list[str]:
    """An adapter's base is left out."""
    base = set(base_names(policy.outline))
    return [name for name, _ in policy.outline.named_parameters() if name not in base]


def fingerprint(sharder: Sharder, reference: Model | None) -> str:
    """Of the weights that a checkpoint leaves out: an adapter's base, and this reference.

    It is free of the layout and of --bf16, as it is taken from the values that were loaded.
    """
    policy, stored = sharder.policy, set(_stored_names(sharder.policy))
    base = {name: x for name, x in policy.pieces().items() if name not in stored and not is_4bit(policy.weights[name])}
    pieces = _keyed("base", base)
    known = _keyed("base", policy.checksums)
    if reference and not reference.adapter_off:
        pieces |= _keyed(
            "reference", {name: x for name, x in reference.pieces().items() if x.values.is_floating_point()}
        )
        if not reference.adapter:
            known |= _keyed("reference", reference.checksums)
    sums: Counter[str] = Counter(known)
    own = own_share({name: piece for name, piece in pieces.items() if name not in known}, sharder.ranks)
    for share in sharder.ranks.gather({name: checksum(x.values) for name, x in own.items()}):
        sums.update(share)
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Tensors:
    """Every rank calls each method at once."""

    sharder: Sharder
    moving_reference: Model | None

    @property
    def shapes(self) -> dict[str, list[int]]:
        policy = self.sharder.policy
        shapes = {name: list(weight.shape) for name, weight in policy.outline.named_parameters()}
        return {name.removeprefix(PEFT_PREFIX): shapes[name] for name in _stored_names(policy)}

    def save(self, folder: Path) -> list[Path]:
        """Each rank writes its share, and returns its files."""
        ranks = self.sharder.ranks
        own, files = own_share(self._weights() | self._rest(), ranks), []
        ranks.together(lambda: files.extend(write_pieces(own, folder, ranks.rank)))
        ranks.on_first(lambda: save_configs(self.sharder.policy, folder))
        return files

    def load(self, stored: Stored, updates: int | None) -> None:
        """`updates` are the optimizer's steps so far. Without them, the policy's weights alone are read."""
        pieces = self._weights() | ({} if updates is None else self._rest())
        self.sharder.ranks.together(lambda: len([stored.read_into(name, piece) for name, piece in pieces.items()]))
        self.sharder.policy.refresh()
        if self.moving_reference:
            self.moving_reference.refresh()
        self.sharder.restored(updates or 0)

    def _weights(self) -> dict[str, Piece]:
        policy = self.sharder.policy
        pieces = policy.pieces()
        weights = {name: pieces[name] for name in _stored_names(policy)}
        kept = () if policy.has_adapter else bare(policy.outline).state_dict().keys()
        buffers = {name: Piece(0, buffer) for name, buffer in policy.lm.named_buffers() if name in kept}
        return _keyed("weights", weights | buffers)

    def _rest(self) -> dict[str, Piece]:
        pieces = _keyed("reference", self.moving_reference.pieces()) if self.moving_reference else {}
        names = {weight: name for name, weight in self.sharder.policy.weights.items()}
        for moment in MOMENTS if self.sharder.options.optim == "adamw" else ():
            pieces |= _keyed(moment, {names[weight]: x for weight, x in self.sharder.moments(moment).items()})
        return pieces
