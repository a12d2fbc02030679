"""A run's checkpoints: writing one so that it appears whole, reading one, and which are kept."""

from __future__ import annotations

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from algos.checkpoints.best import best_of, evaluation_metric
from algos.checkpoints.checkpoint import CONFIG, STATE, Checkpoint, Damaged, checkpoint_folders
from algos.checkpoints.resume import require_same_model
from algos.checkpoints.state import State
from algos.files.disk import flush, remove
from algos.files.outputs import Outputs
from sharding import UserError
from sharding.state.files import Stored
from sharding.state.training import Tensors

log = logging.getLogger("policy_zoo")


def _whole(run: Path) -> dict[int, Path]:
    found = {}
    for step, folder in checkpoint_folders(run).items():
        with suppress(UserError):
            found[step] = Checkpoint.open(folder).folder
    return found


class Keeper:
    """Every rank calls each method at once. `data` and `start` are the run's fingerprints."""

    def __init__(self, outputs: Outputs, tensors: Tensors, tokenizer: Any, data: str, start: str) -> None:
        self.outputs, self.settings, self.tensors, self.tokenizer = outputs, outputs.settings, tensors, tokenizer
        self.ranks = tensors.sharder.ranks
        self.best: tuple[int, float, Path] | None = None  # its step, value and folder
        self._blank = Checkpoint(outputs.folder, 0, outputs.began, {}, tensors.shapes, data, start)
        self._saved: int | None = None

    def folder(self, step: int) -> Path:
        return self.outputs.folder / f"checkpoint-{step}"

    def load(self, checkpoint: Checkpoint) -> State:
        require_same_model(checkpoint, self._blank.shapes, self._blank.start)

        def read() -> None:
            try:
                found.append(State.from_json(json.loads((checkpoint.folder / STATE).read_bytes()), self.ranks.rank))
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise Damaged(checkpoint.folder, f"its {STATE} cannot be read on every node") from error

        found: list[State] = []
        self.ranks.together(read)
        self.tensors.load(Stored(checkpoint.tensor_files), found[0].updates)
        self._saved = checkpoint.step if checkpoint.folder.resolve() == self.folder(checkpoint.step).resolve() else None
        log.info("Resuming after step %d, from %s.", checkpoint.step, checkpoint.folder)
        return found[0]

    def recall_best(self, evaluations: list[dict[str, Any]]) -> None:
        """Among those before a resume, whose checkpoints may be in the run that it came from."""
        if not (self.metric and self.outputs.start and evaluations):
            return
        runs = (self.outputs.folder, self.outputs.start.folder.parent)
        whole = self.ranks.on_first(lambda: _whole(runs[1]) | _whole(runs[0]))
        if kept := self._best_of([row for row in evaluations if row["step"] in whole]):
            self.best = kept["step"], kept[self.metric], whole[kept["step"]]
        if (overall := self._best_of(evaluations)) and overall["step"] not in whole:
            log.warning("Step %d had the best %s so far, but has no whole checkpoint.", overall["step"], self.metric)

    def load_best(self) -> None:
        if not (best := self.best):
            return
        try:
            files = self.ranks.on_first(lambda: Checkpoint.open(best[2]).tensor_files)
        except UserError as error:
            log.warning("The final model is the last one, and not the best: %s", error)
            return
        self.tensors.load(Stored(files), updates=None)
        log.info("The final model is that of step %d, with %s %.4g.", best[0], self.metric, best[1])

    def save(self, state: State, prune: bool = True) -> Path:
        if self._saved != state.step:
            stored = state.to_json(self.ranks)
            with self.outputs.staging() as staged:
                files = self.tensors.save(staged)
                sizes = self.ranks.together(lambda: {path.name: flush(path) for path in files})
                self.ranks.on_first(lambda: self._publish(staged, stored, sizes))
            self._saved = state.step
        if prune and self.settings.save_total_limit:
            self.ranks.on_first(self._prune)
        return self.folder(state.step)

    @property
    def metric(self) -> str | None:
        name = self.settings.metric_for_best_model
        return name and evaluation_metric(name)

    def is_best(self, row: dict[str, Any]) -> bool:
        """Take note of an evaluation."""
        if not self.metric:
            return False
        before = [{"step": self.best[0], self.metric: self.best[1]}] if self.best else []
        if self._best_of([*before, row]) is not row:
            return False
        self.best = row["step"], row[self.metric], self.folder(row["step"])
        return True

    def _best_of(self, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
        if rows and self.metric not in rows[-1]:
            raise UserError(f"--metric_for_best_model must be one of: {', '.join(list(rows[-1])[1:])}.")
        return best_of(rows, self.metric or "", self.settings.greater_is_better)

    def _publish(self, staged: Path, state: dict[str, Any], sizes: list[dict[str, int]]) -> None:
        self.tokenizer.save_pretrained(staged)
        shutil.copy(self.outputs.folder / CONFIG, staged)
        (staged / STATE).write_text(json.dumps(state, default=float))
        files = {name: size for own in sizes for name, size in own.items()}
        others = (path for path in sorted(staged.rglob("*")) if path.is_file() and path.name not in files)
        files |= {str(path.relative_to(staged)): flush(path) for path in others}
        replace(self._blank, folder=staged, step=state["step"], files=files).write_manifest()
        for path in (*staged.glob("*.json"), staged, *self.outputs.logs.paths):
            flush(path)
        remove(self.folder(state["step"]))  # a damaged one, which the resume has passed over
        staged.rename(self.folder(state["step"]))
        flush(self.outputs.folder)

    def _prune(self) -> None:
        """The newest and the best stay, even beyond the limit."""
        steps = list(_whole(self.outputs.folder))  # a damaged one is neither counted on nor removed
        spare = [step for step in steps[:-1] if not self.best or step != self.best[0]]
        for step in spare[: max(0, len(steps) - (self.settings.save_total_limit or len(steps)))]:
            remove(self.folder(step))
