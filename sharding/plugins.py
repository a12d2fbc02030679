"""From a flag's value to a class: a built-in name, an entry point's name, or module:Class."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from sharding.errors import UserError, first_line


def find_class(flag: str, name: str, base: type, built_in: Mapping[str, str]) -> Any:
    """`flag` is also the package that exports `base`. The entry points are in the group policy_zoo.<flag>."""
    group, what = f"policy_zoo.{flag}", base.__name__
    known = {point.name: point.value for point in entry_points(group=group)} | dict(built_in)
    if name not in known and ":" not in name:
        raise UserError(f"There is no {what} {name!r}. --{flag} takes auto, {', '.join(known)} or module:Class.")
    try:
        kind = EntryPoint(name, known.get(name, name), group).load()
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"Cannot load --{flag} {name}: {first_line(error)}. Check the name, and that its module is installed."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UserError(f"--{flag} {name} is not a {what}. Name a subclass of {flag}.{what}.")
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise UserError(f"--{flag} {name} lacks {', '.join(missing)}. Define them.")
    return kind
