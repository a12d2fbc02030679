"""Reading the safetensors files of a Hugging Face model, one tensor at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from sharding.models.model_files import find_file


def weight_files(name: str) -> list[Path]:
    """The files of the model in the folder or the cached Hub repository `name`. Empty unless all of them are there."""
    file_names = ["model.safetensors"]
    index = find_file(name, "model.safetensors.index.json", download=False)
    if index:
        file_names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    paths = [find_file(name, file_name, download=False) for file_name in file_names]
    found = [path for path in paths if path]
    return found if len(found) == len(paths) else []


def weight_names(files: Iterable[Path]) -> set[str]:
    """The names of the tensors in `files`."""
    names: set[str] = set()
    for path in files:
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names


def read_weights(files: Iterable[Path], skip: Callable[[str], bool] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in `files` with their names, but for those whose name `skip` holds true."""
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                if not (skip and skip(name)):
                    yield name, file.get_tensor(name)
