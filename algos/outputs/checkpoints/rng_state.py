"""The global random generators of Python, NumPy and torch, as JSON. The keys are part of the checkpoint format."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def get_rng_states(device: torch.device) -> dict[str, Any]:
    """The generators' states, with that of `device` if it is a GPU."""
    kind, keys, *rest = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "cpu": _to_hex(torch.get_rng_state()),
    }
    if device.type == "cuda":
        states["cuda"] = _to_hex(torch.cuda.get_rng_state(device))
    return states


def set_rng_states(states: dict[str, Any], device: torch.device) -> None:
    """Restore what `get_rng_states` returned, possibly on another kind of `device`."""
    version, numbers, next_gauss = states["python"]
    random.setstate((version, tuple(numbers), next_gauss))
    np.random.set_state(tuple(states["numpy"]))
    torch.set_rng_state(_from_hex(states["cpu"]))
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(_from_hex(states["cuda"]), device)


def _to_hex(state: torch.Tensor) -> str:
    return state.numpy().tobytes().hex()


def _from_hex(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
