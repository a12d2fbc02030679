"""Evaluating a checkpoint: it is exported to a temporary folder, which then loads as any model or adapter does."""

from __future__ import annotations

import logging
import os
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any

from algos.outputs.checkpoints.manifest import MANIFEST, Checkpoint, checkpoint_folders, find_checkpoint
from algos.outputs.run_directory import OUTDATED_MODEL
from sharding import Ranks, RunError, export_checkpoint, first_line

log = logging.getLogger("policy_zoo")

_ADAPTER_CONFIG = "adapter_config.json"


def checkpoint_in(source: Any) -> Checkpoint | None:
    """The checkpoint that `source` names, or the newest of an unfinished run. None for a model or an adapter."""
    if not isinstance(source, str):
        return None
    folder = Path(source).expanduser()
    if (folder / MANIFEST).exists() or any(folder.glob("tensors-*.safetensors")):
        return find_checkpoint(folder)
    has_model = (folder / "config.json").exists() or (folder / _ADAPTER_CONFIG).exists()
    is_outdated = (folder / OUTDATED_MODEL).exists()
    if checkpoint_folders(folder) and (is_outdated or not has_model):
        checkpoint = find_checkpoint(folder)
        log.info("The run in %s has not finished, so its %s is evaluated.", folder, checkpoint.folder.name)
        return checkpoint
    if is_outdated:
        log.warning("The run in %s has not finished. The model there is from before it last started.", folder)
    return None


class ExportedCheckpoint:
    """A temporary copy of `checkpoint` as a model, on each node of the `ranks`. Every rank makes the calls.

    Attributes:
        folder: This node's copy. A full model's weights are there only after `write_weights`.
    """

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks) -> None:
        self._checkpoint = checkpoint
        self._ranks = ranks
        self._is_adapter = _ADAPTER_CONFIG in checkpoint.files
        nodes = ranks.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        writer = nodes.index(nodes[ranks.rank])
        self._writes = ranks.rank == writer
        paths = ranks.together(lambda: tempfile.mkdtemp(prefix="policy-zoo-") if self._writes else "")
        self.folder = Path(paths[writer])

    def write_configs(self) -> None:
        """Write what set-up reads before it loads weights. That includes an adapter, which may resize its base."""
        self._ranks.together(lambda: self._write(configs=True, weights=self._is_adapter))

    def write_weights(self) -> None:
        """Write the rest."""
        self._ranks.together(lambda: self._write(configs=False, weights=not self._is_adapter))

    def close(self) -> None:
        """Delete the copy."""
        if self._writes:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, configs: bool, weights: bool) -> None:
        checkpoint = self._checkpoint
        try:
            if self._writes and configs:
                self._copy_all_but_tensors()
            if self._writes and weights:
                export_checkpoint(
                    checkpoint.folder,
                    checkpoint.tensor_files,
                    checkpoint.shapes,
                    self.folder,
                    is_adapter=self._is_adapter,
                    merge=False,
                    dtype="float32",
                )
        except Exception as error:
            if not isinstance(error, OSError) and "(os error" not in str(error):  # as safetensors reports it
                raise
            raise RunError(
                f"Cannot export {checkpoint.folder} to {self.folder}: {first_line(error)}\n"
                "Set TMPDIR to a folder with room for the model."
            ) from error

    def _copy_all_but_tensors(self) -> None:
        for name in self._checkpoint.files:
            if not name.endswith(".safetensors") and name != "state.json":
                (self.folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self._checkpoint.folder / name, self.folder / name)
