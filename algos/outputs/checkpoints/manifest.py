"""A checkpoint's folder and its manifest, policy_zoo.json. docs/checkpoints.md describes the format."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from sharding import UserError

log = logging.getLogger("policy_zoo")

FORMAT_VERSION = 2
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
_FIELDS_SINCE_FORMAT_2 = {"checksums": "checksums", "logs": "log_checksums"}
_OPTIONAL_FIELDS = {"prompts": "prompts_fingerprint", "start_without_reference": "fingerprint_without_reference"}
_OWN_CHECKSUM = "manifest_checksum"  # of all the other keys
_HASHING_THREADS = 8


class DamagedCheckpoint(UserError):
    """A checkpoint with a file that is missing, cut short, unreadable or changed."""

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
        format_version: The format that it was written in.
        checksums: The checksum of each file, by its path in the folder. Format 1 has none.
        log_checksums: For each of the run's logs, the checksum of each step's lines. Format 1 has none.
        prompts_fingerprint: A hash of the training rows' prompts alone. Older checkpoints lack it.
        fingerprint_without_reference: `frozen_fingerprint` with the reference left out. It is None if the run had no
            reference, and in older checkpoints.
    """

    folder: Path
    step: int
    began: str
    files: dict[str, int]
    shapes: dict[str, list[int]]
    data_fingerprint: str
    frozen_fingerprint: str
    format_version: int = FORMAT_VERSION
    checksums: dict[str, str] = field(default_factory=dict)
    log_checksums: dict[str, dict[str, int]] = field(default_factory=dict)
    prompts_fingerprint: str | None = None
    fingerprint_without_reference: str | None = None

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """Read the manifest in `folder`, and check that every file has its size. `verify` checks their content."""
        try:
            manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            version = manifest["format_version"]
            if version > FORMAT_VERSION and not _is_damaged_version(manifest):
                raise UserError(
                    f"{folder} has format {version}, and this policy-zoo reads up to {FORMAT_VERSION}. Upgrade it."
                )
            fields = _FIELDS
            if version != 1 or _OWN_CHECKSUM in manifest:
                fields = _FIELDS | _FIELDS_SINCE_FORMAT_2
                if manifest.pop(_OWN_CHECKSUM) != _manifest_checksum(manifest):
                    raise DamagedCheckpoint(folder, f"its {MANIFEST} does not match its checksum")
            values = {name: manifest[key] for key, name in fields.items()}
            values |= {name: manifest.get(key) for key, name in _OPTIONAL_FIELDS.items()}
            checkpoint = cls(folder=folder, format_version=version, **values)
            checkpoint._check_files()
        except UserError:
            raise
        except OSError as error:
            raise DamagedCheckpoint(folder, f"{Path(error.filename).name}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(folder, f"its {MANIFEST} cannot be read") from error
        return checkpoint

    def verify(self) -> Checkpoint:
        """Read every file, make sure that it is as it was written, and return this checkpoint."""
        try:
            with ThreadPoolExecutor(_HASHING_THREADS) as threads:
                found = list(threads.map(file_checksum, [self.folder / name for name in self.checksums]))
        except OSError as error:
            raise DamagedCheckpoint(self.folder, f"a file cannot be read: {error}") from error
        for (name, written), checksum in zip(self.checksums.items(), found, strict=True):
            if checksum != written:
                raise DamagedCheckpoint(self.folder, f"{name} is damaged, as it does not match its checksum")
        return self

    def write_manifest(self) -> None:
        """Write policy_zoo.json into the folder."""
        manifest: dict[str, Any] = {"format_version": FORMAT_VERSION}
        fields = _FIELDS | _FIELDS_SINCE_FORMAT_2 | _OPTIONAL_FIELDS
        manifest |= {key: getattr(self, name) for key, name in fields.items()}
        manifest[_OWN_CHECKSUM] = _manifest_checksum(manifest)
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


def file_checksum(path: Path) -> str:
    """The XXH3 hash of a file, in 128 bits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest).encode())


def _is_damaged_version(manifest: dict[str, Any]) -> bool:
    """Whether a manifest that seems to be of a newer format is one of ours, in which only that number has changed."""
    as_ours = manifest | {"format_version": FORMAT_VERSION}
    return as_ours.pop(_OWN_CHECKSUM, None) == _manifest_checksum(as_ours)


def checkpoint_folders(run: Path) -> dict[int, Path]:
    """The `checkpoint-N` folders in `run` by their steps, oldest first, whether they are complete or not."""
    found = []
    for path in run.glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-(\d+)", path.name)
        if match:
            found.append((int(match[1]), path))
    return dict(sorted(found))


def newest_checkpoint(run: Path) -> Checkpoint | None:
    """The newest intact checkpoint in `run`, verified. Damaged ones are skipped with a warning."""
    for folder in reversed(checkpoint_folders(run).values()):
        try:
            return Checkpoint.open(folder).verify()
        except DamagedCheckpoint as error:
            log.warning("Skipping it: %s", str(error).removesuffix(" Use another."))
    return None


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint in the folder `path`, or the newest one if that is a run's folder. It is verified."""
    if not path.is_dir():
        raise UserError(f"There is no folder {path}. Give a checkpoint's, or a run's.")
    if (path / MANIFEST).exists():
        return Checkpoint.open(path).verify()
    newest = newest_checkpoint(path)
    if newest is None and checkpoint_folders(path):
        raise UserError(f"Every checkpoint in {path} is damaged, as the warnings say. Restore one from a copy.")
    return newest or Checkpoint.open(path)  # the second raises, and says what is missing
