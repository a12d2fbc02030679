"""What a `state_dict` returns, as JSON. Decoding builds only the types that are named here, and runs no code.

A JSON scalar or list stands for itself. Every other value is an object with one key, which names its type.
"""

from __future__ import annotations

import base64
import io
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import safetensors.torch
import torch

STORABLE = "numbers, text, bytes, None, tensors, NumPy arrays, and lists, tuples, sets, deques and dicts of those"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}  # subclasses first
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str, list, set, dict, deque, Counter)}


def encode_state(value: Any, place: str = "state") -> Any:
    """A copy of `value` that `json` can write. It raises TypeError, naming the `place` of a value of another type."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode_state(item, f"{place}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, defaultdict):
        for name, factory in _FACTORIES.items():
            if value.default_factory is factory:
                return {"defaultdict": [name, encode_state(dict(value), place)]}
    for name, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            items = [[encode_state(key, place), encode_state(item, f"{place}[{key!r}]")] for key, item in value.items()]
            return {name: items}
    for name, kind in _COLLECTIONS.items():
        if type(value) is kind:
            return {name: encode_state(list(value), place)}
    if isinstance(value, deque):
        return {"deque": [encode_state(list(value), place), value.maxlen]}
    if isinstance(value, bytes):
        return {"bytes": _as_text(value)}
    if isinstance(value, torch.Tensor):
        try:
            return {"tensor": _as_text(safetensors.torch.save({"value": value.detach().cpu().contiguous()}))}
        except (KeyError, RuntimeError, ValueError) as error:
            raise TypeError(f"{place} is a {value.layout} tensor of {value.dtype} on {value.device}") from error
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return {"array" if isinstance(value, np.ndarray) else "scalar": _as_text(file.getvalue())}
    raise TypeError(f"{place} is a {type(value).__name__}")


def decode_state(stored: Any) -> Any:
    """The value that `encode_state` made `stored` of. Tensors are on the CPU."""
    if isinstance(stored, list):
        return [decode_state(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    [(name, content)] = stored.items()
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(decode_state(content)))
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](decode_state(content))
    if name == "defaultdict":
        factory, items = decode_state(content)
        return defaultdict(_FACTORIES[factory], items)
    if name == "deque":
        return deque(*decode_state(content))
    data = base64.b64decode(content)
    if name == "bytes":
        return data
    if name == "tensor":
        return safetensors.torch.load(data)["value"]
    array = np.load(io.BytesIO(data), allow_pickle=False)
    return array if name == "array" else array[()]


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
