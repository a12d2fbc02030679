"""Dataclass fields as flags. Values from the command line, YAML and Python all go through the same checks."""

from __future__ import annotations

import difflib
import inspect
import json
import math
import operator
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from algos.config import trl
from sharding import UserError

_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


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
    """A dataclass field with help and bounds. `alias` is another name for it, `synonyms` other names for its values."""
    bounds = {"minimum": minimum, "maximum": maximum, "above": above, "below": below}
    metadata = {"help": help, "alias": alias, "synonyms": synonyms or {}, **bounds}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def field_type(cls: type, name: str) -> tuple[Any, bool]:
    """A field's type, and whether it may also be None."""
    owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    if "__dataclass_fields__" not in vars(owner):
        raise _not_a_dataclass(owner)
    hint = inspect.get_annotations(owner)[name]
    if isinstance(hint, str):  # one at a time, as typing.get_type_hints fails on any name imported only for mypy
        hint = eval(hint, dict(getattr(sys.modules.get(owner.__module__), "__dict__", {})))
    if get_origin(hint) not in (Union, UnionType):
        return hint, False
    kinds = [kind for kind in get_args(hint) if kind is not NoneType]
    return kinds[0] if len(kinds) == 1 else Any, NoneType in get_args(hint)


def _not_a_dataclass(cls: type) -> UserError:
    return UserError(f"{cls.__name__} declares fields, so it needs the decorator @dataclass(kw_only=True).")


def _convert(value: Any, kind: Any) -> Any:
    """Raises ValueError with what the value should have been."""
    if get_origin(kind) is list:
        return [_convert(item, get_args(kind)[0]) for item in (value if isinstance(value, list | tuple) else [value])]
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(f"one of {', '.join(map(str, get_args(kind)))}")
    elif get_origin(kind) is dict:
        return _mapping(value)
    elif kind is bool:
        if str(value).lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[str(value).lower()]
    elif kind in (int, float):
        return _number(value, kind)
    elif isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is str and not isinstance(value, str):
        raise ValueError("text")
    return value


def _mapping(value: Any) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise ValueError("a JSON object, such as '{\"name\": true}'")
    return dict(value)


def _number(value: Any, kind: type) -> Any:
    try:
        number = float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError("a whole number" if kind is int else "a number")
    return int(value) if kind is int and str(value).isdigit() else kind(number)


def validate(settings: Any) -> None:
    """Give each field of a dataclass its declared type, and check its bounds."""
    cls = type(settings)
    declared = (hint for hint in inspect.get_annotations(cls).values() if "ClassVar" not in str(hint))
    if "__dataclass_fields__" not in vars(cls) and any(declared):
        raise _not_a_dataclass(cls)
    for item in fields(settings):
        given = getattr(settings, item.name)
        kind, optional = field_type(cls, item.name)
        if optional and (given is None or (kind is not str and given in ("none", "None", ["none"]))):
            setattr(settings, item.name, None)
            continue
        try:
            synonyms = item.metadata.get("synonyms")
            value = _convert(synonyms.get(str(given).lower(), given) if synonyms else given, kind)
            for name, (holds, words) in _BOUNDS.items():
                if (bound := item.metadata.get(name)) is not None and not holds(value, bound):
                    raise ValueError(f"{words} {bound}")
        except ValueError as error:
            raise UserError(f"--{item.name} must be {error}, not {given!r}.") from None
        setattr(settings, item.name, value)


def canonical(values: Mapping[str, Any], *classes: type) -> dict[str, Any]:
    """`values` under their fields' own names. A name that no class has is refused, unless TRL's and harmless."""
    names = {
        name: item.name for cls in classes for item in fields(cls) for name in (item.name, item.metadata.get("alias"))
    }
    result = {}
    for key, value in values.items():
        if (spelled := str(key).replace("-", "_")) not in names and spelled in trl.FLAGS:
            trl.pass_over(spelled, value)
            continue
        if (name := names.get(spelled)) is None:
            nearest = difflib.get_close_matches(str(key), [name for name in names if name], n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else "--help lists them."
            raise UserError(f"There is no setting {key!r} for {classes[0].__name__}. {advice}")
        if name in result:
            raise UserError(f"{name} is given twice, under two names. Drop one.")
        result[name] = value
    return result
