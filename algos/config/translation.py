"""A run's settings while TRL's spellings are turned into ours, with what there is to say about that."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from algos.config.flag_schema import FlagSchema
from sharding import UserError

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_UNSET = ("none", "null", "", "{}", "[]")


@dataclass
class Translation:
    """The settings, and the lines of the one block that tells the user how they were read.

    Attributes:
        schema: The run's flags.
        values: By name. A translation takes TRL's out, and puts ours in.
        users_values: Those of the schema's `users_flags`, which no rule for TRL's settings may touch.
        layer_of: For each name, the number of the last layer that gave it.
        notes: A line for each setting that is translated, or ignored for a reason worth giving.
        ignored: The names of the other settings that have no effect.
        problems: A message for each setting that is unknown, refused or invalid.
    """

    schema: FlagSchema
    values: dict[str, Any] = field(default_factory=dict)
    users_values: dict[str, Any] = field(default_factory=dict)
    layer_of: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def take(self, name: str) -> Any:
        """Remove and return TRL's setting `name`. It is None if it is unset, or if the run has a flag of that name."""
        value = None if self.schema.knows(name) else self.values.pop(name, None)
        return None if is_unset(value) else value

    def value_of(self, name: str) -> Any:
        """The given value of the flag `name`, or else its default, or None if the run has no such flag."""
        return self.values.get(name, self.schema.default_of(name)) if self.schema.knows(name) else None

    def translate(self, source: str, flags: Mapping[str, Any], remark: str = "") -> None:
        """Set those of `flags` that were not given themselves, in the place of `source`."""
        new = {name: value for name, value in flags.items() if self.values.get(name) is None}
        self.values |= new
        if new:
            self.note(source, new, remark)
        else:
            self.ignore(source, f"--{next(iter(flags))} is given too")

    def note(self, source: str, flags: Mapping[str, Any], remark: str = "") -> None:
        """Say that `source` has become `flags`."""
        self.notes.append(f"{source} -> {as_flags(flags)}" + (f" ({remark})" if remark else ""))

    def ignore(self, source: str, reason: str) -> None:
        """Say that `source` has no effect, and why."""
        self.notes.append(f"{source} has no effect: {reason}")

    @contextmanager
    def collecting_problems(self) -> Iterator[None]:
        """Add a `UserError` to the problems, and go on."""
        try:
            yield
        except UserError as error:
            self.problems.append(str(error))

    def block(self) -> str:
        """All that there is to say but the problems, or an empty text."""
        lines = list(self.notes)
        if self.ignored:
            listed = f"These have no effect here: {', '.join(sorted(self.ignored))}"
            lines += textwrap.wrap(listed, width=116, subsequent_indent="  ")
        return "\n  ".join(["TRL's settings are read as follows (docs/from-trl.md):", *lines]) if lines else ""


def is_unset(value: Any) -> bool:
    """Whether `value` is None or empty, in Python or as it is typed in a command."""
    if isinstance(value, str):
        return value.lower() in _UNSET
    return value is None or (isinstance(value, list | dict) and not value)


def shown(value: Any) -> str:
    """`value` as it would be typed in a command, cut to part of a line."""
    if isinstance(value, list | tuple):
        text = " ".join(getattr(item, "__name__", str(item)) for item in value)
    else:
        text = json.dumps(value, default=str) if isinstance(value, bool | dict | None) else str(value)
    text = " ".join(text.split())
    return text if len(text) <= 100 else f"{text[:97]}..."


def as_flags(values: Mapping[str, Any]) -> str:
    """`values` as they would be typed in a command."""
    return " ".join(f"--{name} {shown(value)}" for name, value in values.items())


def is_spelled(value: Any, spelling: str) -> bool:
    """Whether `value`, from a command, a file or Python, is the switch, number or word `spelling`."""
    if spelling in ("true", "false"):
        return switch_of(value) is switch_of(spelling)
    return str(value).lower().removesuffix(".0") == spelling


def switch_of(value: Any) -> bool | None:
    """True or False if `value` spells one of them, and otherwise None."""
    return _SWITCHES.get(str(value).lower())


def as_switch(name: str, value: Any) -> bool:
    """The `value` of the setting `name`, which has to be true or false."""
    switch = switch_of(value)
    if switch is None:
        raise UserError(f"--{name} must be true or false, not {shown(value)!r}.")
    return switch


def as_number(name: str, value: Any, minimum: float, maximum: float) -> float:
    """The `value` of the setting `name`, which has to be a number from `minimum` to `maximum`."""
    try:
        if minimum <= float(value) <= maximum and not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"--{name} must be a number from {minimum:,} to {maximum:,}, not {shown(value)!r}.")


def as_list(value: Any) -> list[Any]:
    """The items of a setting that takes none, one or several."""
    if is_unset(value):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """The `value` of the setting `name`: a mapping, a dataclass, JSON, or the path of a JSON file."""
    if is_unset(value):
        return {}
    if is_dataclass(value) and not isinstance(value, type):
        return {item.name: getattr(value, item.name) for item in fields(value)}
    if isinstance(value, str):
        try:
            if value.endswith(".json"):
                with open(value, encoding="utf-8") as file:
                    value = file.read()
            value = json.loads(value)
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"--{name} must be a JSON object ({error}).") from None
    if not isinstance(value, Mapping):
        raise UserError(f"--{name} must be a JSON object, not {shown(value)!r}.")
    return dict(value)
