"""Turning an allocator's error into one that says which flag to change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from sharding import RunError, first_line


@contextmanager
def explain_out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    """If host or device memory runs out within this, raise a `RunError` that ends with `advice()`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        explained = RunError(f"Out of memory: {first_line(error)[:200]}\n{advice()}")
        vars(explained).update(vars(error))  # `resume_from`, if the Trainer has saved a checkpoint
        raise explained from error
