"""Warning of a flag that none of the chosen losses reads."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any


def warn_of_unused_flags(flags: Any, readers: Mapping[str, Sequence[str]], chosen: Collection[str]) -> None:
    """`readers` has the loss types that read each flag of the dataclass `flags`. `chosen` are those of the run."""
    for field in fields(flags):
        if field.name not in readers or getattr(flags, field.name) == field.default:
            continue
        if not set(chosen) & set(readers[field.name]):
            loss_types = " or ".join(readers[field.name])
            warnings.warn(f"--{field.name} has no effect without --loss_type {loss_types}.", stacklevel=5)
