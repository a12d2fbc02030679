"""Keeping freed memory for the next tensor, on a CPU."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SLACK = 400 << 20  # bytes that the gaps may add to the peak; with less, faults take a tenth of a step
POLL_SECONDS = 0.02

_MXFAST, _TRIM_THRESHOLD, _MMAP_THRESHOLD = 1, -1, -3  # as in glibc's malloc.h
_USUAL = 32 << 20  # where glibc's own threshold comes to rest in a program that frees large blocks
_PAGES = Path("/proc/self/statm")


@contextmanager
def kept_heap() -> Iterator[None]:
    """glibc hands a large block back to the system when it is freed, and each page of the next one is then a fault.

    It leaves alone a process whose allocator has been set up from the environment.
    """
    chosen = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_")
    )
    if chosen or platform.libc_ver()[0] != "glibc" or not _PAGES.exists():
        yield
        return
    libc, stopped = ctypes.CDLL(None), threading.Event()
    libc.mallopt(_MMAP_THRESHOLD, 1 << 30)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MXFAST, 0)  # or small free blocks would keep large ones from joining
    watcher = threading.Thread(target=_hold_peak_down, args=(libc, stopped), name="policy-zoo heap", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stopped.set()
        watcher.join()
        libc.mallopt(_MMAP_THRESHOLD, _USUAL)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL)
        libc.mallopt(_MXFAST, 128)
        libc.malloc_trim(0)


def _hold_peak_down(libc: ctypes.CDLL, stopped: threading.Event) -> None:
    """Hand back the gaps that no tensor fits, but only when they would set a new peak."""
    ceiling = 0
    while not stopped.wait(POLL_SECONDS):
        if resident() > ceiling:
            libc.malloc_trim(0)
            ceiling = max(ceiling, resident() + SLACK)


def resident() -> int:
    """The bytes of this process that are in memory."""
    return int(_PAGES.read_text().split()[1]) * mmap.PAGESIZE
