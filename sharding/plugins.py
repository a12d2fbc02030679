"""Finding the Sharder or Rollout that a flag names: a built-in one, an entry point, or module:Class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any

from sharding.errors import UserError, first_line
from sharding.flags import FlagGroup


@dataclass(frozen=True)
class Registry:
    """The classes that one flag can name. Nothing is imported until a class is asked for.

    Attributes:
        flag: The flag, which is also the package that exports the base class. Entry points are in the group
            `policy_zoo.<flag>`.
        base: The name of the base class.
        base_options: The options that every such class takes.
        built_in: The built-in classes as `module:Class`, by name.
    """

    flag: str
    base: str
    base_options: type[FlagGroup]
    built_in: Mapping[str, str]

    def find(self, name: str) -> Any:
        """The class that `name` stands for."""
        group = f"policy_zoo.{self.flag}"
        known = dict(self.built_in)
        if name not in known:  # listing the entry points reads every installed package's metadata
            known = {point.name: point.value for point in entry_points(group=group)} | known
        if name not in known and ":" not in name:
            raise UserError(
                f"There is no {self.base} {name!r}. --{self.flag} takes auto, {', '.join(known)} or module:Class."
            )
        given = f"--{self.flag} {name}"
        try:
            found = EntryPoint(name, known.get(name, name), group).load()
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"Cannot load {given}: {first_line(error)}. Check the name, and that its module is installed."
            ) from error
        if not (isinstance(found, type) and issubclass(found, resolve_name(f"{self.flag}:{self.base}"))):
            raise UserError(f"{given} is not a {self.base}. Name a subclass of {self.flag}.{self.base}.")
        missing = sorted(getattr(found, "__abstractmethods__", ()))
        if missing:
            raise UserError(f"{given} lacks {', '.join(missing)}. Define them.")
        return found

    def options_class(self, name: Any) -> Any:
        """The options of the class that `name` stands for. A built-in class is not imported, so `--help` is quick."""
        if not isinstance(name, str) or name == "auto" or name in self.built_in:
            return self.base_options
        return self._options_class_of(self.find(name))

    def options_for(self, plug_in: Any, options: Any) -> Any:
        """`options`, with defaults for any flags that the class `plug_in` adds."""
        wanted = self._options_class_of(plug_in)
        if isinstance(options, wanted):
            return options
        return wanted(**{item.name: getattr(options, item.name) for item in fields(self.base_options)})

    def _options_class_of(self, plug_in: Any) -> Any:
        wanted = plug_in.options_class
        if not (isinstance(wanted, type) and issubclass(wanted, self.base_options)):
            raise UserError(f"{plug_in.__name__}.options_class must be a subclass of {self.base_options.__name__}.")
        return wanted
