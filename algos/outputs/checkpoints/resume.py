"""Finding the checkpoint to resume from, and making sure that it belongs to this run."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from algos.outputs.checkpoints.flag_changes import FlagChanges, read_flags
from algos.outputs.checkpoints.manifest import (
    CONFIG,
    STATE,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_folders,
    find_checkpoint,
    newest_checkpoint,
)
from algos.outputs.config_yaml import RunConfig
from algos.outputs.jsonl_logs import COMPLETIONS, METRICS
from sharding import UserError

log = logging.getLogger("policy_zoo")

_NEW_RUN = "For a new run from its weights, export it with python -m algos.export."
_NO_WEIGHTS = hashlib.sha256(b"{}").hexdigest()  # the fingerprint of a run that has no frozen weights to compare


@dataclass(frozen=True, kw_only=True)
class Fingerprints:
    """Hashes of what a checkpoint depends on and does not hold.

    Attributes:
        data: Of the training rows.
        prompts: Of their prompts alone.
        frozen: Of the weights that are not stored.
        frozen_without_reference: Of those but the reference's. None if the run has no reference.
    """

    data: str
    prompts: str
    frozen: str
    frozen_without_reference: str | None


def find_resume_checkpoint(asked: str | bool | None, output_dir: str | None) -> Checkpoint | None:
    """The checkpoint that `--resume_from_checkpoint` asks for: a path, or True for the newest in `output_dir`."""
    if isinstance(asked, str):
        return find_checkpoint(Path(asked).expanduser())
    if not (asked and output_dir):
        return None
    run = Path(output_dir).expanduser()
    checkpoint = newest_checkpoint(run)
    if checkpoint is None and any(map(_has_all_of_its_files, checkpoint_folders(run).values())):
        # It was written in full and has been damaged since. Starting afresh would replace the run's logs.
        raise UserError(f"Every checkpoint in {run} is damaged. Restore one, or delete them to start afresh.")
    if checkpoint is None:
        log.info("%s has no complete checkpoint, so the run starts afresh.", output_dir)
    return checkpoint


def _has_all_of_its_files(folder: Path) -> bool:
    with suppress(DamagedCheckpoint):
        Checkpoint.open(folder)
        return True
    return False


def logged_steps(checkpoint: Checkpoint) -> Mapping[str, Mapping[str, int | None]]:
    """For each log, the steps that it held when `checkpoint` was saved, with their checksums.

    Format 1 did not record them, so its steps follow from its settings, and have None for a checksum.
    """
    if checkpoint.format_version > 1:
        return checkpoint.log_checksums
    flags = read_flags(checkpoint.folder / CONFIG)
    steps = {METRICS: range(1, checkpoint.step + 1)}
    if flags.get("log_completions") and (checkpoint.folder.parent / COMPLETIONS).exists():
        interval = flags.get("num_iterations", 1) * flags.get("log_completions_steps", 1)
        steps[COMPLETIONS] = range(1, checkpoint.step + 1, interval)
    return {name: dict.fromkeys(map(str, numbers)) for name, numbers in steps.items()}


def is_same_run(path: Path, config: RunConfig) -> bool:
    """Whether the config.yaml at `path` is of the run that `config` describes, on the same model and data set."""
    return not FlagChanges(path, config).make_another_run


def require_same_run(checkpoint: Checkpoint, config: RunConfig, data_fingerprint: str, prompts: str) -> None:
    """Refuse a checkpoint that would lose its meaning under `config`, or with other rows. Warn of the rest."""
    changes = FlagChanges(checkpoint.folder / CONFIG, config)
    refusals = changes.refusals
    has_same_rows = changes.only_cut_the_rows and checkpoint.prompts_fingerprint == prompts
    if not refusals and checkpoint.data_fingerprint != data_fingerprint and not has_same_rows:
        refusals = ["the data set has changed: its rows, their order, or their tokens under the tokenizer and template"]
    if refusals:
        raise UserError(f"Cannot resume from {checkpoint.folder}, as {'; '.join(refusals)}. Undo that. {_NEW_RUN}")
    for change in changes.warnings:
        log.warning("The run goes on differently from its checkpoint, as %s.", change)


def stored_origin(checkpoint: Checkpoint) -> list[int]:
    """The `origin` in the state of `checkpoint`, which is needed before the rest is loaded."""
    try:
        return list(json.loads((checkpoint.folder / STATE).read_bytes()).get("origin", []))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise DamagedCheckpoint(checkpoint.folder, f"its {STATE} cannot be read") from error


def require_same_evaluation(path: Path, config: RunConfig) -> None:
    """Refuse to go on with the evaluation whose config.yaml is at `path`, if `config` would sample or score anew."""
    changes = FlagChanges(path, config).of_an_evaluation
    if changes:
        raise UserError(
            f"Cannot resume the evaluation in {path.parent}, as {'; '.join(changes)}. Undo that, or give another "
            "--output_dir."
        )


def require_same_shapes(checkpoint: Checkpoint, shapes: dict[str, list[int]]) -> None:
    """Refuse a checkpoint whose weights have other `shapes`."""
    for name in shapes | checkpoint.shapes:
        if shapes.get(name) != checkpoint.shapes.get(name):
            raise UserError(
                f"{checkpoint.folder} is of another model: {name} has the shape {checkpoint.shapes.get(name)} "
                f"there and {shapes.get(name)} here. Give the run's own --model and LoRA flags."
            )


def require_same_frozen_weights(checkpoint: Checkpoint, found: Fingerprints) -> None:
    """Refuse a checkpoint that was trained beside other frozen weights than those `found`.

    A reference may come or go, as it does when `--beta` leaves 0 or returns to it.
    """
    if checkpoint.frozen_fingerprint == found.frozen:
        return
    if found.frozen_without_reference is None:
        is_same = found.frozen in (checkpoint.fingerprint_without_reference, _NO_WEIGHTS)
    else:
        had_reference = checkpoint.fingerprint_without_reference is not None
        is_same = not had_reference and checkpoint.frozen_fingerprint == found.frozen_without_reference
    if not is_same:
        raise UserError(
            f"A frozen model, such as the reference, a teacher or an adapter's base, is not the one that "
            f"{checkpoint.folder} was trained with. Give --model, --ref_model and any other as they were when the run "
            "began; a model object has been trained in place."
        )
