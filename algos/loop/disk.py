"""Changing files so that a crash at any moment leaves nothing that passes for whole."""

from __future__ import annotations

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


def remove(folder: Path) -> None:
    """It loses its name first."""
    trash = folder.with_name(".removing")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder.rename(trash))
