"""config.yaml: every setting of a run, in a form that `--config` reads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from algos.base.algorithm import Algorithm
from rewards import name_for_config
from sharding import UserError

IN_MEMORY = "<in memory>"  # stands for an object that a Python program passed
# Repeating a run from its config must neither overwrite it nor resume it.
_NOT_REPEATED = {"overwrite_output_dir": False, "resume_from_checkpoint": None}
_HEADER = "# Written by policy-zoo. --config on this file repeats the run."


@dataclass(frozen=True)
class RunConfig:
    """A run's settings as config.yaml stores them.

    Attributes:
        values: The algorithm's name and every flag, as plain values.
        algorithm_flags: The names of the algorithm's own flags.
    """

    values: dict[str, Any]
    algorithm_flags: list[str]

    @classmethod
    def of(cls, algorithm: Algorithm, flag_values: Mapping[str, Any]) -> RunConfig:
        """From the algorithm, and the values of all other flags."""
        own = {item.name: getattr(algorithm, item.name) for item in fields(algorithm)}
        others = {name: value for name, value in flag_values.items() if name not in own}
        stored = {name: _stored(name, value) for name, value in (own | others).items()}
        return cls({"algorithm": type(algorithm).__name__, **stored, **_NOT_REPEATED}, list(own))

    def write(self, path: Path, began: str) -> None:
        """Replace the file atomically. `began` is the time that identifies the run."""
        text = yaml.safe_dump(self.values, sort_keys=False, allow_unicode=True)
        staged = path.with_name(".config")
        staged.write_text(f"{_HEADER}\n# It began at {began}.\n{text}", encoding="utf-8")
        staged.replace(path)


def _stored(name: str, value: Any) -> Any:
    if not (isinstance(value, dict) and name.endswith("kwargs")):
        return _plain(value)
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return IN_MEMORY


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple) and not any(isinstance(item, dict) for item in value):  # dicts are rows
        return [_plain(item) for item in value]
    if callable(value):
        return name_for_config(value) or IN_MEMORY
    return IN_MEMORY


def is_written_config(path: Path, began: str = "") -> bool:
    """Whether a run wrote this file: any run, or the one that `began` then."""
    text = path.read_bytes() if path.is_file() else b""
    return text.startswith(_HEADER.encode()) and began.encode() in text


def read_config(path: str, algorithm_name: str) -> dict[str, Any]:
    """The settings in a YAML file. A file that names another algorithm is refused."""
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read --config {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"--config {path} must hold one `name: value` line for each setting.")
    named = values.pop("algorithm", algorithm_name)
    if named != algorithm_name:
        raise UserError(f"{path} is for {named}, not {algorithm_name}. Run that algorithm's command.")
    return values
