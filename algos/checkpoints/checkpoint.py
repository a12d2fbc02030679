"""One checkpoint's folder. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharding import UserError

log = logging.getLogger("policy_zoo")

FORMAT = 1
MANIFEST, STATE, CONFIG = "policy_zoo.json", "state.json", "config.yaml"


class Damaged(UserError):
    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"{folder} is not a whole checkpoint: {fault}. Use another.")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    began: str  # the run's first start, which identifies it and is the date in its chat template
    files: dict[str, int]  # and their sizes
    shapes: dict[str, list[int]]  # of the stored weights
    data: str  # fingerprints: of the rows, and of the weights that are not stored
    start: str

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        try:
            manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            if (version := manifest["format_version"]) > FORMAT:
                raise UserError(f"{folder} has format {version}, and this policy-zoo reads up to {FORMAT}. Upgrade it.")
            found = cls(
                folder, **{name: manifest[name] for name in ("step", "began", "files", "shapes", "data", "start")}
            )
            for name, size in found.files.items():
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise Damaged(folder, f"its {MANIFEST} names a file outside it")
                if (actual := (folder / name).stat().st_size) != size:
                    raise Damaged(folder, f"{name} has {actual} bytes of {size}")
        except UserError:
            raise
        except OSError as error:
            raise Damaged(folder, f"{Path(error.filename).name}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(folder, f"its {MANIFEST} cannot be read") from error
        return found

    def write_manifest(self) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "folder"}
        (self.folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT, **fields}) + "\n")

    @property
    def tensor_files(self) -> list[Path]:
        return [self.folder / name for name in self.files if name.endswith(".safetensors")]


def checkpoint_folders(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def newest(run: Path) -> Checkpoint | None:
    for folder in reversed(checkpoint_folders(run).values()):
        try:
            return Checkpoint.open(folder)
        except Damaged as error:
            log.warning("Passing over it: %s", str(error).removesuffix(" Use another."))
    return None


def find(path: Path) -> Checkpoint:
    """The checkpoint in this folder, or the newest in this run's."""
    if not path.is_dir():
        raise UserError(f"There is no folder {path}. Give a checkpoint's, or a run's.")
    return (None if (path / MANIFEST).exists() else newest(path)) or Checkpoint.open(path)
