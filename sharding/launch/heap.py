"""Keeping freed memory for the next tensor, on a CPU."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_MXFAST, _TRIM_THRESHOLD, _MMAP_THRESHOLD = 1, -1, -3  # as in glibc's malloc.h
_USUAL = 32 << 20  # where glibc's own threshold comes to rest in a program that frees large blocks


@contextmanager
def kept_heap() -> Iterator[None]:
    """glibc hands a large block back to the system when it is freed, and each page of the next one is then a fault.

    It leaves alone a process whose allocator has been set up from the environment.
    """
    chosen = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_")
    )
    if chosen or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 1 << 30)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MXFAST, 0)  # or small free blocks would keep large ones from joining
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _USUAL)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL)
        libc.mallopt(_MXFAST, 128)
        libc.malloc_trim(0)
