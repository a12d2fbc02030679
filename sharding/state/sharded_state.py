"""Saving and loading a checkpoint's tensors: trained weights, buffers, AdamW's moments and a moving reference.

A critic's are stored as the policy's are, under keys that start with `critic/`.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sharding.models.adapter_layout import AdapterLayout
from sharding.models.lora import PEFT_PREFIX, saved_weight_names, saved_weight_shapes, unwrap_peft
from sharding.models.mixed_precision import checksum
from sharding.models.placement import Piece
from sharding.models.prepared_model import PreparedModel
from sharding.models.qlora import layers_in_4bit
from sharding.optimizer import MOMENTS
from sharding.sharder import Sharder
from sharding.state.save_pretrained import save_configs
from sharding.state.tensor_files import TensorFiles, deduplicate_shards, write_shards

ADAPTER_KEYS = "adapter_keys.json"  # for each key of the adapter's file, its tensor in the checkpoint and its shape
T = TypeVar("T")


@dataclass(frozen=True)
class ShardedState:
    """The tensors that a run needs in order to resume. Each rank saves its own shards, and any layout can load them.

    Every rank calls each method at once.

    Attributes:
        sharder: Holds the policy and its optimizer.
        moving_reference: A reference that `Sharder.move` updates, whose weights are saved too.
        critic: Holds a second trained model and its optimizer, which are saved too.
    """

    sharder: Sharder
    moving_reference: PreparedModel | None = None
    critic: Sharder | None = None

    def fingerprint(
        self, fixed_reference: PreparedModel | None = None, frozen: Mapping[str, PreparedModel] | None = None
    ) -> str:
        """A hash of the weights that a checkpoint leaves out: adapters' bases, `fixed_reference` and other `frozen`.

        It does not depend on the layout or on `--bf16`, as it is taken from the values that were loaded.
        """
        ranks = self.sharder.ranks
        shards, load_time_checksums = self._unsaved_weights(fixed_reference)
        for name, model in (frozen or {}).items():
            shards |= _with_checkpoint_keys(f"frozen/{name}", _floating_point_shards(model))
            load_time_checksums |= _with_checkpoint_keys(f"frozen/{name}", model.checksums)
        if self.critic:
            base_shards, base_checksums = ShardedState(self.critic)._unsaved_weights(None)
            shards |= _with_checkpoint_keys("critic", base_shards)
            load_time_checksums |= _with_checkpoint_keys("critic", base_checksums)
        unsummed = {key: shard for key, shard in shards.items() if key not in load_time_checksums}
        own_shards = deduplicate_shards(unsummed, ranks)
        own_checksums = {key: checksum(shard.values) for key, shard in own_shards.items()}
        totals: Counter[str] = Counter(load_time_checksums)
        for rank_checksums in ranks.gather(own_checksums):
            totals.update(rank_checksums)  # this adds: a weight's checksum is the sum of its shards' checksums
        return hashlib.sha256(json.dumps(totals, sort_keys=True).encode()).hexdigest()

    @property
    def shapes(self) -> dict[str, list[int]]:
        """The unsharded shape of each of the policy's saved weights, by its name in the checkpoint."""
        return saved_weight_shapes(self.sharder.policy.outline)

    def save(self, folder: Path) -> list[Path]:
        """Write this rank's shards into `folder`, and return their files. Rank 0 also writes the model's configs."""
        ranks = self.sharder.ranks
        shards = self._policy_shards() | self._training_shards() | self._exported_base_shards()
        own_shards = deduplicate_shards(shards, ranks)
        files: list[Path] = []

        def write() -> None:
            files.extend(write_shards(own_shards, folder, ranks.rank))

        ranks.together(write)
        ranks.on_first(lambda: self._save_configs(folder))
        return files

    def load(self, files: Iterable[Path], updates: int | None, critic_updates: int = 0) -> None:
        """Read a checkpoint into the policy, the optimizer, the moving reference and the critic.

        Args:
            files: The files that `save` returned, from all the ranks that wrote the checkpoint.
            updates: The number of optimizer steps before the checkpoint, or None to read only the policy's weights.
            critic_updates: The number of the critic's optimizer steps.
        """
        stored = TensorFiles(files)
        shards = self._policy_shards()
        if updates is not None:
            shards |= self._training_shards()

        def read() -> None:
            for key, shard in shards.items():
                stored.read_into(key, shard)

        self.sharder.ranks.together(read)
        self.sharder.policy.refresh()
        if self.moving_reference:
            self.moving_reference.refresh()
        self.sharder.restored(updates or 0)
        if self.critic and updates is not None:
            self.critic.policy.refresh()
            self.critic.restored(critic_updates)

    def _save_configs(self, folder: Path) -> None:
        policy = self.sharder.policy
        save_configs(policy, folder)
        if policy.adapter_layout:
            keys = adapter_keys(policy.adapter_layout, policy.outline)
            (folder / ADAPTER_KEYS).write_text(json.dumps(keys))

    def _exported_base_shards(self) -> dict[str, Piece]:
        """This rank's shards of the base's tensors that are in the adapter's file, such as resized embeddings.

        Only an export reads them. A resume loads them from where the run first did.
        """
        policy = self.sharder.policy
        if not policy.adapter_layout:
            return {}
        saved_names = set(saved_weight_names(policy.outline))
        shards = policy.pieces() | {name: Piece(0, buffer) for name, buffer in policy.module.named_buffers()}
        names = [name for name in policy.adapter_layout.names.values() if name not in saved_names]
        return _with_checkpoint_keys("base", {name: shards[name] for name in names})

    def _policy_shards(self) -> dict[str, Piece]:
        """This rank's shards of the policy's saved weights and, without an adapter, its persistent buffers."""
        policy = self.sharder.policy
        all_shards = policy.pieces()
        shards = {name: all_shards[name] for name in saved_weight_names(policy.outline)}
        if not policy.has_adapter:
            persistent_names = unwrap_peft(policy.outline).state_dict().keys()
            for name, buffer in policy.lm.named_buffers():
                if name in persistent_names:
                    shards[name] = Piece(0, buffer)
        return _with_checkpoint_keys("weights", shards)

    def _training_shards(self) -> dict[str, Piece]:
        """This rank's shards of the moving reference, of AdamW's moments, and of all that the critic has."""
        shards: dict[str, Piece] = {}
        if self.moving_reference:
            shards |= _with_checkpoint_keys("reference", self.moving_reference.pieces())
        names = {weight: name for name, weight in self.sharder.policy.weights.items()}
        for section, by_weight in self._optimizer_shards().items():
            shards |= _with_checkpoint_keys(section, {names[weight]: shard for weight, shard in by_weight.items()})
        if self.critic:
            critic = ShardedState(self.critic)
            shards |= _with_checkpoint_keys("critic", critic._policy_shards() | critic._training_shards())
        return shards

    def _optimizer_shards(self) -> dict[str, dict[Any, Piece]]:
        """This rank's shards of the optimizer's state, by their section in a checkpoint and by their weight."""
        if self.sharder.options.optim == "sgd":
            return {}
        optimizer = getattr(self.sharder, "optimizer", None)
        if optimizer is not None and hasattr(optimizer, "stored_tensors"):  # bitsandbytes', which is never sharded
            return {
                section: {weight: Piece(0, tensor) for weight, tensor in by_weight.items()}
                for section, by_weight in optimizer.stored_tensors().items()
            }
        return {moment: self.sharder.moments(moment) for moment in MOMENTS}

    def _unsaved_weights(self, reference: PreparedModel | None) -> tuple[dict[str, Piece], dict[str, int]]:
        """This rank's shards of the base and the fixed reference, and the checksums that were taken as they loaded.

        4-bit weights are left out. A weight that is stored in bf16 has such a checksum, of its unrounded values.
        """
        policy = self.sharder.policy
        saved_names = set(saved_weight_names(policy.outline))
        left_out = saved_names | set(layers_in_4bit(policy.outline))
        base_shards = {name: shard for name, shard in policy.pieces().items() if name not in left_out}
        shards = _with_checkpoint_keys("base", base_shards)
        checksums = _with_checkpoint_keys("base", policy.checksums)

        if reference and not reference.adapter_off:  # with the adapter off, the reference is the base
            shards |= _with_checkpoint_keys("reference", _floating_point_shards(reference))
            if not reference.adapter:  # a frozen adapter has the policy's checksums, which are the base's
                checksums |= _with_checkpoint_keys("reference", reference.checksums)
        return shards, checksums


def _floating_point_shards(model: PreparedModel) -> dict[str, Piece]:
    return {name: shard for name, shard in model.pieces().items() if shard.values.is_floating_point()}


def adapter_keys(layout: AdapterLayout, outline: Any) -> dict[str, dict[str, Any]]:
    """The content of `ADAPTER_KEYS`, for the adapter of the model `outline`."""
    saved_names = set(saved_weight_names(outline))
    tensors = dict(outline.named_parameters()) | dict(outline.named_buffers())
    keys = {}
    for key, name in layout.names.items():
        section = "weights" if name in saved_names else "base"
        keys[key] = {"tensor": f"{section}/{name.removeprefix(PEFT_PREFIX)}", "shape": list(tensors[name].shape)}
    return keys


def _with_checkpoint_keys(section: str, by_name: Mapping[str, T]) -> dict[str, T]:
    """Turn each weight's name into its key in a checkpoint, `section/name`."""
    return {f"{section}/{name.removeprefix(PEFT_PREFIX)}": value for name, value in by_name.items()}
