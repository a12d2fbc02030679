"""Changing files so that a crash at any moment leaves nothing that passes for whole."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from sharding import RunError


class WriteError(RunError):
    pass


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError | SafetensorError) and "(os error" not in str(error):  # as Rust says it
            raise
        cause = str(error).strip().rpartition("\n")[2]  # another rank's comes with its traceback
        raise WriteError(
            f"Cannot write to {folder}: {cause}. The checkpoints that are there are whole. Make room, and "
            "go on with --resume_from_checkpoint; --save_total_limit keeps fewer."
        ) from error


def flush(path: Path) -> int:
    """Put a file or folder on the disk, and return its size."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


def is_own(path: Path, mark: str) -> bool:
    return path.is_file() and mark.encode() in path.read_bytes()


def replace_own_file(path: Path, text: str, mark: str) -> None:
    """Write a file that a reader never sees in part. One that is there without `mark` is the user's, and stays."""
    if path.exists() and not is_own(path, mark):
        raise FileExistsError(errno.EEXIST, "A file of your own is there", str(path))
    staged = path.with_name(f".{path.name}.new")
    try:
        staged.write_text(text, encoding="utf-8", errors="replace")
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """It loses its name first."""
    trash = folder.with_name(".removing")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder.rename(trash))
