"""Dataclass fields as flags. Values from the command line, YAML and Python all go through the same checks.

Every component declares its own flags with `flag`. This module is here because every package may import `sharding`.
"""

from __future__ import annotations

import inspect
import json
import math
import operator
import os
import reprlib
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from sharding.errors import UserError

_BOUNDS = {
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
}
_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOOLEANS = _BOOLEAN_WORDS | {"1": True, "0": False}
_MAX_JSON_DEPTH = 100


def flag(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
    alias: str | None = None,
    synonyms: Mapping[str, str] | None = None,
) -> Any:
    """A dataclass field that is also a command-line flag, a YAML key and a keyword of `train`.

    The field's annotation is the flag's type: `bool`, `int`, `float`, `str`, a `Literal`, a `list` or a `dict`, each
    with or without `| None`. The bounds of a list hold for each of its items.

    Args:
        default: The value if the flag is not given.
        help: Its line in `--help`.
        minimum: The lowest value that is allowed.
        maximum: The highest value that is allowed.
        above: Values have to be greater than this.
        below: Values have to be less than this.
        alias: Another name for the flag.
        synonyms: Other names for its values, in lower case, such as `{"true": "group"}`.
    """
    bounds = {"minimum": minimum, "maximum": maximum, "above": above, "below": below}
    metadata = {"help": help, "alias": alias, "synonyms": synonyms or {}, **bounds}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Flag:
    """A description of one dataclass field, from which the command line and the reference are made.

    Attributes:
        name: The field's name.
        type: Its annotation, without `| None`.
        optional: Whether it may be None.
        default: Its default, or None if it has none.
        help: Its line in `--help`. It is empty unless the field was made by `flag`.
        alias: Its other name.
    """

    name: str
    type: Any
    optional: bool
    default: Any
    help: str
    alias: str | None

    @classmethod
    def of_fields(cls, owner: Any) -> list[Flag]:
        """One for each field of the dataclass `owner`, in order."""
        return [cls._of_field(owner, item) for item in fields(owner)]

    @classmethod
    def _of_field(cls, owner: Any, item: Field[Any]) -> Flag:
        kind, optional = _field_type(owner, item.name)
        default = item.default if item.default_factory is MISSING else item.default_factory()
        return cls(
            name=item.name,
            type=kind,
            optional=optional,
            default=None if default is MISSING else default,
            help=item.metadata.get("help", ""),
            alias=item.metadata.get("alias"),
        )

    @property
    def choices(self) -> tuple[Any, ...]:
        """The values of a `Literal`, or of a list of them. Other flags have none."""
        single = get_args(self.type)[0] if get_origin(self.type) is list else self.type
        return get_args(single) if get_origin(single) is Literal else ()


@dataclass(frozen=True, kw_only=True)
class FlagGroup:
    """The base of a component's flags: a frozen dataclass whose values are converted and checked when it is made.

    Fields that are made by `flag` appear on the command line. Other fields are for the program to set.
    """

    def __post_init__(self) -> None:
        validate_flags(self)

    @classmethod
    def flags(cls) -> list[Flag]:
        """The fields that are flags."""
        return [item for item in Flag.of_fields(cls) if item.help]

    @classmethod
    def from_flags(cls, values: Mapping[str, Any]) -> Self:
        """An instance with those of `values` that are this class's flags."""
        return cls(**{item.name: values[item.name] for item in cls.flags() if item.name in values})


def validate_flags(instance: Any) -> None:
    """Convert each field of the dataclass `instance` to its declared type.

    Raises:
        UserError: With one line for each bad value.
    """
    cls = type(instance)
    declared = [hint for hint in inspect.get_annotations(cls).values() if "ClassVar" not in str(hint)]
    if declared and "__dataclass_fields__" not in vars(cls):
        raise _not_a_dataclass(cls)
    problems = []
    for item in fields(instance):
        given = getattr(instance, item.name)
        try:
            value = _checked(cls, item, given)
        except ValueError as error:
            if isinstance(error, UserError):
                raise
            problems.append(f"--{item.name} must be {error}, not {_shortened(given)}.")
        else:
            object.__setattr__(instance, item.name, value)  # which a frozen dataclass allows too
    if problems:
        raise UserError("\n".join(problems))


def _shortened(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > sys.float_info.max_exp:
        return "one of hundreds of digits"  # Python refuses to print the longest
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 100
    shortener.maxlevel = 3
    return shortener.repr(value)


def _checked(cls: type, item: Field[Any], given: Any) -> Any:
    """Raises ValueError with what the value should have been."""
    kind, optional = _field_type(cls, item.name)
    is_spelled_none = kind is not str and given in ("none", "None", ["none"])
    if optional and (given is None or is_spelled_none):
        return None
    synonyms = item.metadata.get("synonyms")
    if synonyms:
        word = str(given).lower()
        if word not in synonyms and word in _BOOLEAN_WORDS and word not in get_args(kind):
            word = str(_BOOLEAN_WORDS[word]).lower()  # so `off` goes wherever `false` does
        given = synonyms.get(word, given)
    value = _convert(given, kind)
    items = value if isinstance(value, list) else [value]
    for name, (holds, words) in _BOUNDS.items():
        bound = item.metadata.get(name)
        if bound is not None and not all(holds(item, bound) for item in items):
            raise ValueError(f"{words} {bound:,}")
    return value


def _field_type(cls: type, name: str) -> tuple[Any, bool]:
    """A field's type, and whether it may also be None."""
    owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    if "__dataclass_fields__" not in vars(owner):
        raise _not_a_dataclass(owner)
    hint = inspect.get_annotations(owner)[name]
    if isinstance(hint, str):  # one at a time, as typing.get_type_hints fails on any name imported only for mypy
        module = sys.modules.get(owner.__module__)
        hint = eval(hint, dict(getattr(module, "__dict__", {})))
    if get_origin(hint) not in (Union, UnionType):
        return hint, False
    kinds = [kind for kind in get_args(hint) if kind is not NoneType]
    kind = kinds[0] if len(kinds) == 1 else Any
    return kind, NoneType in get_args(hint)


def _not_a_dataclass(cls: type) -> UserError:
    arguments = "frozen=True, kw_only=True" if issubclass(cls, FlagGroup) else "kw_only=True"
    return UserError(f"{cls.__name__} declares fields, so it needs the decorator @dataclass({arguments}).")


def _convert(value: Any, kind: Any) -> Any:
    if get_origin(kind) is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [_convert(item, get_args(kind)[0]) for item in items]
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(f"one of {', '.join(map(str, get_args(kind)))}")
        return value
    if get_origin(kind) is dict:
        return _mapping(value)
    if kind is bool:
        if str(value).lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[str(value).lower()]
    if kind in (int, float):
        return _number(value, kind)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind is str and not isinstance(value, str):
        raise ValueError("text")
    return value


def _mapping(value: Any) -> dict[str, Any]:
    too_deep = ValueError(f"nested no more deeply than the limit of {_MAX_JSON_DEPTH} levels")
    if isinstance(value, str):
        try:
            value = json.loads(value, object_pairs_hook=without_repeated_keys)
        except RecursionError:
            raise too_deep from None
        except json.JSONDecodeError:
            pass  # it is refused below, as is any other text
        except ValueError as error:
            raise ValueError(f"a valid JSON object ({error})") from None
    if not isinstance(value, Mapping):
        raise ValueError("a JSON object, such as '{\"name\": true}'")
    if _is_deeper_than(value, _MAX_JSON_DEPTH):
        raise too_deep
    return dict(value)


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key, of which `json` would silently keep the last value."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return levels == 0 or any(_is_deeper_than(item, levels - 1) for item in items)


def _number(value: Any, kind: type) -> Any:
    number = math.nan
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError("a whole number" if kind is int else "a number")
    if kind is int and str(value).isdigit():
        return int(value)  # a float would round a large seed
    return kind(number)
