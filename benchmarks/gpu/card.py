"""The card, the libraries, and the two rates that bound a step."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from benchmarks.speed.matrices import matrix_rate
from benchmarks.speed.trainers import now

LIBRARIES = ("torch", "triton", "transformers", "accelerate", "peft", "datasets", "trl")


@dataclass(frozen=True)
class Card:
    """The device that is measured. In a rehearsal it is the CPU, whose memory is given as 0."""

    name: str
    memory_gb: float
    matmul_flops: float  # a second
    bandwidth: float  # bytes a second
    versions: dict[str, str | None]  # None: not installed


def measure_card(device: str) -> Card | None:
    """None if `device` is cuda and torch finds none."""
    import torch

    if device == "cpu":
        name = "CPU"
        memory_gb = 0.0
    elif torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        memory_gb = torch.cuda.get_device_properties(device).total_memory / 1e9
    else:
        return None
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    versions |= {library: _version(library) for library in LIBRARIES}
    return Card(name, memory_gb, matrix_rate(device), _bandwidth(device), versions)


def _bandwidth(device: str) -> float:
    """Bytes read and written a second, in the best of 10 copies that are too large for the device's cache."""
    import torch

    source = torch.rand(2**25 if device == "cpu" else 2**30, device=device)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(10):
        started = now()
        target.copy_(source)
        seconds.append(now() - started)
    return 2 * source.nbytes / min(seconds)


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
