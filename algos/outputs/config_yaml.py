"""config.yaml: every setting of a run, in a form that `--config` reads."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from algos.base.algorithm import Algorithm
from algos.data.mixture_entries import MixtureEntry
from algos.data.named_sets import NamedSets
from rewards import name_for_config
from sharding import Flag

IN_MEMORY = "<in memory>"  # stands for an object that a Python program passed
# Repeating a run from its config must neither overwrite it nor resume it, and may have other ranks.
_NOT_REPEATED = {"overwrite_output_dir": False, "resume_from_checkpoint": None, "num_gpus": None}
_HEADER = "# Written by policy-zoo. --config on this file repeats the run."
_QUOTING_NOTE = "# Text that looks like a number is in quotes."

TAG = "tag:yaml.org,2002:"
# What `--config` takes for a number: those of YAML 1.2, and also `1_000`.
_DIGITS = "[0-9]+(_[0-9]+)*"
NUMBER_PATTERNS = {
    "int": re.compile(rf"([-+]?{_DIGITS}|0o[0-7]+|0x[0-9a-fA-F]+)$"),
    "float": re.compile(
        rf"([-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$"
    ),
}


class _ConfigDumper(yaml.SafeDumper):
    """Quotes text that either YAML 1.1 or 1.2 would take for something else, so that both read the same values."""


for _name, _pattern in NUMBER_PATTERNS.items():
    _ConfigDumper.add_implicit_resolver(TAG + _name, _pattern, list("-+.0123456789"))


@dataclass(frozen=True)
class RunConfig:
    """A run's settings as config.yaml stores them.

    Attributes:
        values: The algorithm's name and every flag, as plain values.
        algorithm_flags: The names of the algorithm's own flags.
        algorithm_defaults: Their defaults, as plain values.
    """

    values: dict[str, Any]
    algorithm_flags: list[str]
    algorithm_defaults: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, algorithm: Algorithm, flag_values: Mapping[str, Any]) -> RunConfig:
        """From the algorithm, and the values of all other flags."""
        own = {item.name: getattr(algorithm, item.name) for item in fields(algorithm)}
        others = {name: value for name, value in flag_values.items() if name not in own}
        stored = {name: _stored(name, value) for name, value in (own | others).items()}
        defaults = {flag.name: _stored(flag.name, flag.default) for flag in Flag.of_fields(type(algorithm))}
        return cls({**algorithm_keys(type(algorithm)), **stored, **_NOT_REPEATED}, list(own), defaults)

    def write(self, path: Path, began: str) -> None:
        """Replace the file atomically. `began` is the time that identifies the run."""
        text = yaml.dump(self.values, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)
        staged = path.with_name(".config")
        staged.write_text(f"{_HEADER}\n# It began at {began}.\n{_QUOTING_NOTE}\n{text}", encoding="utf-8")
        staged.replace(path)


def algorithm_keys(algorithm: type[Algorithm]) -> dict[str, str]:
    """The keys by which a config names the class `algorithm`."""
    return {"algorithm": algorithm.__name__} | ({"algorithm_id": algorithm.config_id} if algorithm.config_id else {})


def algorithm_of(values: Mapping[str, Any]) -> str:
    """The algorithm that a config's `values` name, in words that differ for two classes of one name."""
    name = values.get("algorithm")
    return f"{name} of {values['algorithm_id']}" if values.get("algorithm_id") else str(name)


def _stored(name: str, value: Any) -> Any:
    if name == "environment_factory" and isinstance(value, dict):
        factories = {key: _plain(factory) for key, factory in value.items()}
        return IN_MEMORY if IN_MEMORY in factories.values() else factories
    if not (isinstance(value, dict) and name.endswith(("kwargs", "peft_config"))):
        return _plain(value)
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError):
        return IN_MEMORY


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)  # YAML cannot write a subclass
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple) and not any(isinstance(item, dict) for item in value):  # dicts are rows
        return [_plain(item) for item in value]
    if isinstance(value, MixtureEntry) and isinstance(value.path, str):
        return value.given_keys()
    if isinstance(value, NamedSets):
        sources = [entry.get("path") if isinstance(entry, dict) else entry for entry in value.values()]
        return dict(value) if all(isinstance(source, str) for source in sources) else IN_MEMORY
    if callable(value):
        return name_for_config(value) or IN_MEMORY
    return IN_MEMORY


def is_written_config(path: Path, began: str = "") -> bool:
    """Whether a run wrote this file: any run, or the one that `began` then."""
    text = path.read_bytes() if path.is_file() else b""
    return has_written_header(text) and began.encode() in text


def has_written_header(content: bytes) -> bool:
    """Whether `content` starts as the config.yaml of a run does."""
    return content.startswith(_HEADER.encode())


def is_yaml_1_1_config(content: bytes) -> bool:
    """Whether a run wrote this config.yaml before `_ConfigDumper` quoted the numbers of YAML 1.2."""
    return has_written_header(content) and _QUOTING_NOTE.encode() not in content
