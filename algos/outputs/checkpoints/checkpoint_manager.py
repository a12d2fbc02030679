"""Saving a checkpoint atomically, loading one, keeping the best, and pruning old ones."""

from __future__ import annotations

import json
import logging
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from algos.outputs.atomic_writes import fsync, remove_folder
from algos.outputs.checkpoints.best_model import best_of, evaluation_metric
from algos.outputs.checkpoints.in_flight_schema import write_batches
from algos.outputs.checkpoints.manifest import (
    CONFIG,
    STATE,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_folders,
    file_checksum,
)
from algos.outputs.checkpoints.resume import Fingerprints, require_same_frozen_weights, require_same_shapes
from algos.outputs.checkpoints.state_schema import state_from_json, state_to_json
from algos.outputs.checkpoints.trainer_state import TrainerState
from algos.outputs.options import CheckpointOptions
from algos.outputs.run_directory import RunDirectory
from sharding import ShardedState, UserError

log = logging.getLogger("policy_zoo")


class BestCheckpoint(NamedTuple):
    """The checkpoint of the best evaluation so far, and its value of `--metric_for_best_model`."""

    step: int
    value: float
    folder: Path


class _WrittenFile(NamedTuple):
    size: int
    checksum: str

    @classmethod
    def flush(cls, path: Path) -> _WrittenFile:
        """Flush a file that this rank has just written, and hash it while it is still in the page cache."""
        return cls(fsync(path), file_checksum(path))


class CheckpointManager:
    """A run's checkpoints. Every rank calls each method at once.

    Args:
        options: The checkpoint flags.
        directory: The run's folder.
        tensors: The weights and the optimizer state.
        tokenizer: It is saved in each checkpoint.
        stores_columns: Whether groups that are trained on again are stored with their columns.
        fingerprints: Of the training rows, and of the weights that are not stored.
    """

    def __init__(
        self,
        options: CheckpointOptions,
        directory: RunDirectory,
        tensors: ShardedState,
        tokenizer: Any,
        *,
        stores_columns: bool,
        fingerprints: Fingerprints,
    ) -> None:
        self.options = options
        self.best: BestCheckpoint | None = None
        self._directory = directory
        self._tensors = tensors
        self._tokenizer = tokenizer
        self._stores_columns = stores_columns
        self._fingerprints = fingerprints
        self._ranks = tensors.sharder.ranks
        self._metric = evaluation_metric(options.metric_for_best_model) if options.metric_for_best_model else None
        self._last_saved_step: int | None = None
        self._saved_steps: set[int] = set()  # since this process started

    def save(self, state: TrainerState, prune: bool = True) -> Path:
        """Write the checkpoint of `state`, unless it exists, and return its folder. With `prune`, remove old ones."""
        if self._last_saved_step != state.step:
            state_json = state_to_json(state, self._ranks, self._stores_columns)
            with self._directory.staging() as staged:
                state_json["in_flight"], own_files = write_batches(state.in_flight, staged, self._ranks)
                own_files += self._tensors.save(staged)
                by_rank = self._ranks.together(lambda: {path.name: _WrittenFile.flush(path) for path in own_files})
                files = {name: file for of_rank in by_rank for name, file in of_rank.items()}
                self._ranks.on_first(lambda: self._publish(staged, state.step, state_json, files))
            self._saved_steps.add(state.step)
            self._last_saved_step = state.step
        if prune:
            self._prune()
        return self._folder(state.step)

    def load(self, checkpoint: Checkpoint) -> TrainerState:
        """Read `checkpoint` into the models and the optimizer, and return the rest of it."""
        require_same_shapes(checkpoint, self._tensors.shapes)
        require_same_frozen_weights(checkpoint, self._fingerprints)
        state = self._read_state(checkpoint)
        self._tensors.load(checkpoint.tensor_files, state.applied_updates, state.critic_updates)
        if checkpoint.folder.resolve() == self._folder(checkpoint.step).resolve():
            self._last_saved_step = checkpoint.step
        log.info("Resuming after step %d, from %s.", checkpoint.step, checkpoint.folder)
        return state

    def record_evaluation(self, row: dict[str, Any]) -> bool:
        """Take note of an evaluation's `row` of metrics, and say whether it is the best so far."""
        if not self._metric:
            return False
        earlier = [{"step": self.best.step, self._metric: self.best.value}] if self.best else []
        if self._best_of([*earlier, row]) is not row:
            return False
        self.best = BestCheckpoint(row["step"], row[self._metric], self._folder(row["step"]))
        return True

    def recall_best(self, evaluations: list[dict[str, Any]]) -> None:
        """Find the best of the `evaluations` before a resume. Its checkpoint may be in the folder resumed from."""
        resumed = self._directory.resume_from
        if not (self._metric and resumed and evaluations):
            return
        folders: dict[int, Path] = {}
        for run in (resumed.folder.parent, self._directory.folder):
            complete = self._ranks.on_first(partial(_complete_checkpoints, run))
            folders |= {step: run / folder.name for step, folder in complete.items()}
        best_saved = self._best_of([row for row in evaluations if row["step"] in folders])
        if best_saved:
            self.best = BestCheckpoint(best_saved["step"], best_saved[self._metric], folders[best_saved["step"]])
        best = self._best_of(evaluations)
        if best and best["step"] not in folders:
            log.warning("Step %d had the best %s so far, but has no complete checkpoint.", best["step"], self._metric)

    def load_best(self) -> None:
        """Give the policy the weights of the best checkpoint, if there is one."""
        best = self.best
        if best is None:
            return
        try:
            checkpoint = self._ranks.on_first(lambda: Checkpoint.open(best.folder).verify())
        except UserError as error:
            log.warning("The final model is the last one, and not the best: %s", error)
            return
        self._tensors.load([best.folder / path.name for path in checkpoint.tensor_files], updates=None)
        log.info("The final model is that of step %d, with %s %.4g.", best.step, self._metric, best.value)

    def _folder(self, step: int) -> Path:
        return self._directory.folder / f"checkpoint-{step}"

    def _best_of(self, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
        if rows and self._metric not in rows[-1]:
            names = [name for name in rows[-1] if name != "step"]
            raise UserError(f"--metric_for_best_model must be one of: {', '.join(names)}.")
        return best_of(rows, self._metric or "", self.options.greater_is_better)

    def _read_state(self, checkpoint: Checkpoint) -> TrainerState:
        states = []

        def read() -> None:  # it returns nothing, as `together` would send that to every rank
            try:
                stored = json.loads((checkpoint.folder / STATE).read_bytes())
                states.append(state_from_json(stored, checkpoint.folder, self._ranks.rank))
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise DamagedCheckpoint(checkpoint.folder, f"its {STATE} cannot be read on every node") from error

        self._ranks.together(read)
        return states[0]

    def _publish(
        self, staged: Path, step: int, state_json: dict[str, Any], ranks_files: dict[str, _WrittenFile]
    ) -> None:
        """In rank 0: add the small files and the manifest, flush everything, and give the folder its name."""
        self._directory.save_tokenizer(self._tokenizer, staged)
        shutil.copy(self._directory.folder / CONFIG, staged)
        (staged / STATE).write_text(json.dumps(state_json, default=float))
        files = dict(ranks_files)
        for path in sorted(staged.rglob("*")):
            if path.is_file() and path.name not in ranks_files:
                files[str(path.relative_to(staged))] = _WrittenFile.flush(path)
        Checkpoint(
            folder=staged,
            step=step,
            began=self._directory.began,
            files={name: file.size for name, file in files.items()},
            checksums={name: file.checksum for name, file in files.items()},
            log_checksums=self._directory.logs.checksums,
            shapes=self._tensors.shapes,
            data_fingerprint=self._fingerprints.data,
            prompts_fingerprint=self._fingerprints.prompts,
            frozen_fingerprint=self._fingerprints.frozen,
            fingerprint_without_reference=self._fingerprints.frozen_without_reference,
        ).write_manifest()
        for path in (*staged.glob("*.json"), staged, *self._directory.logs.paths):
            fsync(path)
        remove_folder(self._folder(step))  # a damaged one, which the resume has skipped
        staged.rename(self._folder(step))
        fsync(self._directory.folder)

    def _prune(self) -> None:
        """Remove the oldest checkpoints beyond `--save_total_limit`. The newest and the best always stay."""
        limit = self.options.save_total_limit
        if not limit:
            return

        resumed = self._directory.resume_from
        first_step = resumed.step if resumed else 0

        def remove_oldest() -> None:
            # A damaged one is neither counted nor removed. That includes the later ones that the resume has skipped.
            complete = _complete_checkpoints(self._directory.folder)
            steps = [step for step in complete if step <= first_step or step in self._saved_steps]
            removable = [step for step in steps[:-1] if not self.best or step != self.best.step]
            excess = max(0, len(steps) - limit)
            for step in removable[:excess]:
                remove_folder(self._folder(step))

        self._ranks.on_first(remove_oldest)


def _complete_checkpoints(run: Path) -> dict[int, Path]:
    """By their steps, oldest first."""
    complete = {}
    for step, folder in checkpoint_folders(run).items():
        with suppress(UserError):
            complete[step] = Checkpoint.open(folder).folder
    return complete
