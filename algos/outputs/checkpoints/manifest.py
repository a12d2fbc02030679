"""A checkpoint's folder and its manifest, policy_zoo.json. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharding import UserError

log = logging.getLogger("policy_zoo")

FORMAT_VERSION = 1
MANIFEST = "policy_zoo.json"
STATE = "state.json"
CONFIG = "config.yaml"

# Each key in the manifest, with the field of `Checkpoint` that holds it. The keys are part of the format.
_FIELDS = {
    "step": "step",
    "began": "began",
    "files": "files",
    "shapes": "shapes",
    "data": "data_fingerprint",
    "start": "frozen_fingerprint",
}


class DamagedCheckpoint(UserError):
    """A checkpoint with a file that is missing, cut short or unreadable."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"{folder} is not a complete checkpoint: {fault}. Use another.")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """One checkpoint, as its manifest describes it.

    Attributes:
        folder: Where it is.
        step: The steps that were done.
        began: When its run first started. That identifies the run, and is the date in its chat template.
        files: The size of each file, by its path in the folder.
        shapes: The shape of each stored weight.
        data_fingerprint: A hash of the training rows.
        frozen_fingerprint: A hash of the weights that are not stored: an adapter's base, and a fixed reference.
    """

    folder: Path
    step: int
    began: str
    files: dict[str, int]
    shapes: dict[str, list[int]]
    data_fingerprint: str
    frozen_fingerprint: str

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """Read the manifest in `folder`, and check that every file in it has its size."""
        try:
            manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["format_version"]
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has format {version}, and this policy-zoo reads up to {FORMAT_VERSION}. Upgrade it."
                )
            checkpoint = cls(folder=folder, **{field: manifest[key] for key, field in _FIELDS.items()})
            checkpoint._check_files()
        except UserError:
            raise
        except OSError as error:
            raise DamagedCheckpoint(folder, f"{Path(error.filename).name}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(folder, f"its {MANIFEST} cannot be read") from error
        return checkpoint

    def write_manifest(self) -> None:
        """Write policy_zoo.json into the folder."""
        manifest = {"format_version": FORMAT_VERSION} | {key: getattr(self, field) for key, field in _FIELDS.items()}
        (self.folder / MANIFEST).write_text(json.dumps(manifest) + "\n")

    @property
    def tensor_files(self) -> list[Path]:
        """The files that hold weights and optimizer state."""
        return [self.folder / name for name in self.files if name.endswith(".safetensors")]

    def _check_files(self) -> None:
        for name, size in self.files.items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise DamagedCheckpoint(self.folder, f"its {MANIFEST} names a file outside it")
            actual = (self.folder / name).stat().st_size
            if actual != size:
                raise DamagedCheckpoint(self.folder, f"{name} has {actual} bytes of {size}")


def checkpoint_folders(run: Path) -> dict[int, Path]:
    """The `checkpoint-N` folders in `run` by their steps, oldest first, whether they are complete or not."""
    found = []
    for path in run.glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-(\d+)", path.name)
        if match:
            found.append((int(match[1]), path))
    return dict(sorted(found))


def newest_checkpoint(run: Path) -> Checkpoint | None:
    """The newest complete checkpoint in `run`. Damaged ones are skipped with a warning."""
    for folder in reversed(checkpoint_folders(run).values()):
        try:
            return Checkpoint.open(folder)
        except DamagedCheckpoint as error:
            log.warning("Skipping it: %s", str(error).removesuffix(" Use another."))
    return None


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint in the folder `path`, or the newest one if that is a run's folder."""
    if not path.is_dir():
        raise UserError(f"There is no folder {path}. Give a checkpoint's, or a run's.")
    if (path / MANIFEST).exists():
        return Checkpoint.open(path)
    return newest_checkpoint(path) or Checkpoint.open(path)  # the second raises, and says what is missing
