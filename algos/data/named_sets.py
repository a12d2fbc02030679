"""The forms in which `--eval_dataset` gives several held-out sets, each under its name."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from algos.data.split_slices import parse_split
from sharding import UserError

_NAME = re.compile(r"[\w.-]+")  # it becomes part of each metric's name
_KEYS = ("path", "name", "split")  # of a set that is given in full, as in `--datasets`
_EXAMPLE = "--eval_dataset easy=a.jsonl hard=b.jsonl"


class NamedSets(dict[str, Any]):
    """Held-out sets by name. Each is what `--dataset` takes, or a dict with that as `path`, a `name` and a `split`."""


def parse_eval_dataset(value: Any, train_split: str, test_split: str) -> Any:
    """The `value` of `--eval_dataset` as `NamedSets` if it names its sets, and otherwise as the one source.

    A mapping that has rows under the name of the `test_split`, as a `DatasetDict` may, is one source.
    """
    if isinstance(value, NamedSets):
        return value
    if isinstance(value, list) and value and all(isinstance(word, str) for word in value):
        if len(value) > 1:
            return _from_pairs([_name_and_source(word) for word in value])
        [value] = value
    if isinstance(value, str):
        return _from_text(value)
    if not isinstance(value, Mapping):
        return value
    tested = {part.name for part in parse_split(test_split)}
    if not all(name in value and _is_rows(value[name]) for name in tested):
        return _from_pairs(list(value.items()))
    if value.keys() - tested - {part.name for part in parse_split(train_split)}:
        warnings.warn(
            f"Only the {test_split} split of eval_dataset is evaluated. To evaluate each as a named set, give a dict "
            f"in which no set is called {min(tested)}.",
            stacklevel=5,
        )
    return value


def _from_text(text: str) -> Any:
    if os.path.exists(os.path.expanduser(text)):  # a partitioned data set has folders such as `lang=en`
        return text
    if text.lstrip().startswith("{"):
        try:
            return _from_pairs(_json_pairs(text))
        except json.JSONDecodeError as error:
            raise UserError(f"--eval_dataset is not valid JSON: {error}. Or write {_EXAMPLE}.") from None
    name, equals, source = text.partition("=")
    return _from_pairs([(name, source)]) if equals and _NAME.fullmatch(name) else text


def _json_pairs(text: str) -> list[tuple[str, Any]]:
    """The outer object's items, with any that repeat a name."""
    pairs = json.loads(text, object_pairs_hook=tuple)
    return [(name, dict(source) if isinstance(source, tuple) else source) for name, source in pairs]


def _is_rows(source: Any) -> bool:
    return isinstance(source, Iterable) and not isinstance(source, str | Mapping)


def _name_and_source(word: str) -> tuple[str, str]:
    name, equals, source = word.partition("=")
    if not equals:
        raise UserError(f"Each of several held-out sets needs a name, and {word!r} has none. Write {_EXAMPLE}.")
    return name, source


def _from_pairs(pairs: list[tuple[Any, Any]]) -> NamedSets:
    if not pairs:
        raise UserError(f"--eval_dataset names no set. Drop it, or write {_EXAMPLE}.")
    sets = NamedSets()
    for key, source in pairs:
        name = str(key)
        if not _NAME.fullmatch(name):
            raise UserError(f"A held-out set cannot be called {name!r}. Use letters, digits, `_`, `-` and `.`.")
        if name in sets:
            raise UserError(f"--eval_dataset has two sets called {name}. Rename one.")
        sets[name] = _checked_entry(name, source) if _is_entry(source) else _checked_source(name, source)
    return sets


def _is_entry(source: Any) -> bool:
    """Any other mapping has rows under the names of its splits."""
    return isinstance(source, Mapping) and ("path" in source or any(isinstance(item, str) for item in source.values()))


def _checked_entry(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    for key, item in entry.items():
        if key not in _KEYS:
            raise UserError(f"The held-out set {name} has the key {key!r}. Use only {', '.join(_KEYS)}.")
        if key != "path" and not isinstance(item, str | None):
            raise UserError(f"The `{key}` of the held-out set {name} must be text. Put it in quotes.")
    return dict(entry) | {"path": _checked_source(name, entry.get("path"))}


def _checked_source(name: str, source: Any) -> Any:
    if source is None or isinstance(source, int | float) or (isinstance(source, str) and not source):
        raise UserError(f"The held-out set {name} has no data. Give it a file, a folder or a Hub id.")
    return os.fspath(source) if isinstance(source, os.PathLike) else source
