"""Which flags a run takes: its algorithm's, the components', and those that its plug-ins add."""

from __future__ import annotations

import difflib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, get_args, get_origin

from algos.base.algorithm import Algorithm
from algos.config.settings import Settings
from rollout import rollout_options_class
from sharding import Flag, UserError, sharder_options_class

PLUG_IN_FLAGS = ("sharding", "rollout")  # their values name classes, which may add flags


class FlagSchema:
    """The flags of one run.

    An algorithm's flag hides a component's flag of the same name, so a new release's flag breaks no algorithm.

    Args:
        algorithm: The algorithm's class.
        given: The flags that were given. Only `PLUG_IN_FLAGS` are read.

    Attributes:
        algorithm: The algorithm's class.
        groups: The class of each field of `Settings`.
        algorithm_flags: The names of the algorithm's own flags.
        users_flags: Those of them that a user's class declares. They mean what it says, whatever they mean in TRL.
        flags_by_owner: The flags of the algorithm and of each group, in the order of `--help`.
        problems: A message for each plug-in that cannot be used. Its flags are then missing.
    """

    def __init__(self, algorithm: type[Algorithm], given: Mapping[str, Any]) -> None:
        own_flags = Flag.of_fields(algorithm)
        self.algorithm = algorithm
        self.algorithm_flags = {flag.name for flag in own_flags}
        self.users_flags = self.algorithm_flags & _declared_by_a_user(algorithm)
        self.groups = Settings.groups()
        self.problems: list[str] = []
        self._add_plug_ins({name: value for name, value in given.items() if name not in self.algorithm_flags})

        self.flags_by_owner: dict[type, list[Flag]] = {algorithm: own_flags}
        for group in self.groups.values():
            self.flags_by_owner[group] = [
                replace(flag, default=algorithm.flag_defaults.get(flag.name, flag.default))
                for flag in group.flags()
                if flag.name not in self.algorithm_flags
            ]

        self._names: dict[str, str] = {}  # each flag's name, by its name and by its alias
        self._text_flags: set[str] = set()
        built_in = {flag.name for group in Settings.groups().values() for flag in group.flags()} - self.algorithm_flags
        for flags in self.flags_by_owner.values():
            for flag in flags:
                if _takes_text(flag, flag.name in built_in):
                    self._text_flags.add(flag.name)
                self._names[flag.name] = flag.name
                if flag.alias:
                    self._names[flag.alias] = flag.name

    @property
    def may_sample(self) -> bool:
        """Whether the algorithm samples, with some values of its flags."""
        return "max_completion_length" in self.algorithm_flags or bool(self.algorithm.max_completion_length)

    def knows(self, key: Any) -> bool:
        """Whether `key` is a flag's name or alias."""
        return _spelling(key) in self._names

    def takes_text(self, key: Any) -> bool:
        """Whether `key` names a flag whose value is text, even if it looks like a number."""
        return self._names.get(_spelling(key)) in self._text_flags

    def name_of(self, key: Any) -> str:
        """The own name of the flag that `key` stands for. For any other key, that key with `_` in place of `-`."""
        return self._names.get(_spelling(key), _spelling(key))

    def default_of(self, name: str) -> Any:
        """The default of the flag `name`."""
        return next(flag.default for flags in self.flags_by_owner.values() for flag in flags if flag.name == name)

    def describe_unknown(self, key: Any, other_names: Iterable[str]) -> str:
        """The message for a `key` that is no flag, with the nearest of the flags and `other_names`."""
        nearest = difflib.get_close_matches(str(key), {*self._names, *other_names}, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "--help lists them."
        return f"There is no setting {key!r} for {self.algorithm.__name__}. {advice}"

    def _add_plug_ins(self, given: Mapping[str, Any]) -> None:
        plug_ins: list[tuple[str, str, Callable[[str], Any]]] = [("sharder", "sharding", sharder_options_class)]
        if self.may_sample:
            plug_ins.append(("rollout", "rollout", rollout_options_class))
        for field, name, options_class in plug_ins:
            try:
                self._use_group(field, options_class(given.get(name, "auto")))
            except UserError as error:
                self.problems.append(str(error))

    def _use_group(self, field: str, group: Any) -> None:
        """Put a plug-in's subclass in the place of its base, unless one of its new flags is taken."""
        inherited = {flag.name for flag in self.groups[field].flags()}
        others = [flag for other in self.groups.values() for flag in other.flags()]
        taken = {"config", "help", *self.algorithm_flags}
        taken.update(name for flag in others for name in (flag.name, flag.alias) if name)
        for flag in group.flags():
            clashes = taken & {flag.name, flag.alias}
            if clashes and flag.name not in inherited:
                raise UserError(f"{group.__name__} adds --{min(clashes)}, which is a flag already. Rename that field.")
        self.groups[field] = group


def _declared_by_a_user(algorithm: type[Algorithm]) -> set[str]:
    names: set[str] = set()
    for base in algorithm.__mro__:
        spec = getattr(sys.modules.get(base.__module__), "__spec__", None)  # under `python -m`, the module is __main__
        if not (spec and spec.name.startswith("algos.")):
            names.update(inspect.get_annotations(base))
    return names


def _takes_text(flag: Flag, is_built_in: bool) -> bool:
    if flag.choices:
        return all(isinstance(choice, str) for choice in flag.choices)
    single = get_args(flag.type)[0] if get_origin(flag.type) is list else flag.type
    return single is str or (single is Any and is_built_in)  # ours take a name, or from Python an object


def _spelling(key: Any) -> str:
    return str(key).replace("-", "_")
