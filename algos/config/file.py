"""config.yaml: every setting of a run, in a form that `--config` reads."""

from __future__ import annotations

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from algos.config.flags import canonical
from algos.config.settings import Settings
from rewards.names import name_for_config
from sharding import UserError

IN_MEMORY = "<in memory>"  # stands for an object that a Python program passed
_ONCE = {"overwrite_output_dir": False, "resume_from_checkpoint": None}  # a repeat neither destroys a run nor goes on
_HEADER = "# Written by policy-zoo. --config on this file repeats the run.\n"


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple) and not any(isinstance(item, dict) for item in value):
        return [_plain(item) for item in value]
    return (callable(value) and name_for_config(value)) or IN_MEMORY


def _stored(name: str, value: Any) -> Any:
    if not (isinstance(value, dict) and name.endswith("kwargs")):
        return _plain(value)
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return IN_MEMORY


def config_values(algorithm: Any, settings: Settings) -> dict[str, Any]:
    parts = (algorithm, settings, algorithm)  # its flags come first, and win over a newer setting of the same name
    values = {item.name: _stored(item.name, getattr(part, item.name)) for part in parts for item in fields(part)}
    return {"algorithm": type(algorithm).__name__, **values, **_ONCE}


def write_config(path: Path, algorithm: Any, settings: Settings, began: str) -> None:
    text = yaml.safe_dump(config_values(algorithm, settings), sort_keys=False, allow_unicode=True)
    path.with_name(".config").write_text(f"{_HEADER}# It began at {began}.\n{text}", encoding="utf-8")
    path.with_name(".config").replace(path)


def is_written_config(path: Path, began: str = "") -> bool:
    """Whether a run wrote it: any run, or the one that began then."""
    text = path.read_bytes() if path.is_file() else b""
    return text.startswith(_HEADER.strip().encode()) and began.encode() in text


def read_config(path: str, algorithm: type) -> dict[str, Any]:
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read --config {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"--config {path} must hold one `name: value` line for each setting.")
    if (name := values.pop("algorithm", algorithm.__name__)) != algorithm.__name__:
        raise UserError(f"{path} is for {name}, not {algorithm.__name__}. Run that algorithm's command.")
    return canonical(values, algorithm, Settings)
