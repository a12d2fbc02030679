"""Changing files so that a crash at any moment leaves nothing that looks complete and is not."""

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
    """A file could not be written, most likely because the disk is full."""


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failure to write into `folder` into a `WriteError`."""
    try:
        yield
    except Exception as error:
        is_from_rust = "(os error" in str(error)  # as tokenizers reports it
        if not (isinstance(error, OSError | SafetensorError) or is_from_rust):
            raise
        cause = str(error).strip().rpartition("\n")[2]  # another rank's error comes with its traceback
        raise WriteError(
            f"Cannot write to {folder}: {cause}. The checkpoints that are there are intact. Make room, and "
            "go on with --resume_from_checkpoint; --save_total_limit keeps fewer."
        ) from error


def fsync(path: Path) -> int:
    """Flush a file or folder to the disk, and return its size."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


def is_own(path: Path, mark: str) -> bool:
    """Whether this library wrote the file, which it shows by holding the text `mark`."""
    return path.is_file() and mark.encode() in path.read_bytes()


def replace_own_file(path: Path, text: str, mark: str) -> None:
    """Write a file atomically. One that is there without `mark` is the user's: it stays, and this raises."""
    if path.exists() and not is_own(path, mark):
        raise FileExistsError(errno.EEXIST, "A file of your own is there", str(path))
    staged = path.with_name(f".{path.name}.new")
    try:
        staged.write_text(text, encoding="utf-8", errors="replace")
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted one is never found under its name."""
    trash = folder.with_name(".removing")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder.rename(trash))
