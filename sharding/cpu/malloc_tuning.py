"""Tuning glibc's malloc to keep freed memory for the next tensor, which saves page faults when training on a CPU."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SLACK = 400 << 20  # bytes that free blocks may add to the peak; with less, page faults take a tenth of a step
POLL_SECONDS = 0.02

# The parameters of mallopt, as in glibc's malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_USUAL_MMAP_THRESHOLD = 32 << 20  # where glibc's dynamic threshold settles in a program that frees large blocks
_USUAL_MXFAST = 128
_MALLOC_VARIABLES = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_")
_STATM = Path("/proc/self/statm")


@contextmanager
def tuned_malloc() -> Iterator[None]:
    """Make malloc keep freed memory for reuse within this block, which speeds up training on a CPU.

    By default glibc returns a large block to the system when it is freed, and each page of the next one is then a page
    fault. This does nothing without glibc, or if environment variables already tune the allocator.
    """
    if _is_tuned_by_environment() or platform.libc_ver()[0] != "glibc" or not _STATM.exists():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never trim automatically
    libc.mallopt(_M_MXFAST, 0)  # or small free blocks would keep large ones from coalescing
    stopped = threading.Event()
    trimmer = threading.Thread(target=_trim_at_new_peaks, args=(libc, stopped), name="policy-zoo malloc", daemon=True)
    trimmer.start()
    try:
        yield
    finally:
        stopped.set()
        trimmer.join()
        libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)
        libc.mallopt(_M_MXFAST, _USUAL_MXFAST)
        libc.malloc_trim(0)


def _is_tuned_by_environment() -> bool:
    has_tunables = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return has_tunables or any(name in os.environ for name in _MALLOC_VARIABLES)


def _trim_at_new_peaks(libc: ctypes.CDLL, stopped: threading.Event) -> None:
    """Return free blocks to the system, but only when fragmentation would raise the peak of resident memory."""
    ceiling = 0
    while not stopped.wait(POLL_SECONDS):
        if resident() > ceiling:
            libc.malloc_trim(0)
            ceiling = max(ceiling, resident() + SLACK)


def resident() -> int:
    """The resident memory (RSS) of this process, in bytes."""
    resident_pages = int(_STATM.read_text().split()[1])
    return resident_pages * mmap.PAGESIZE
