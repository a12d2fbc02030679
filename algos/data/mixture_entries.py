"""The entries of `--datasets`, which has the form of TRL's `datasets:` list."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from algos.data.split_slices import parse_split
from sharding import FlagGroup, UserError, flag

_EXAMPLE = '[{"path": "a.jsonl"}, {"path": "b.csv", "weight": 2}]'


@dataclass(frozen=True, kw_only=True)
class MixtureEntry(FlagGroup):
    """One source of a mixture, and how much of it to take. The keys down to `fraction` are TRL's."""

    path: Any = flag(None, "What --dataset takes, or json, csv or parquet with `data_files` or `data_dir`")
    name: str | None = flag(None, "The configuration of a Hub data set, or a sub-folder of a local one")
    data_dir: str | None = flag(None, "The folder inside `path` that has the files")
    data_files: Any = flag(None, "A file or a pattern, a list of them, or those of each split")
    split: str = flag("train", "The split to read, or a slice of it such as train[:5%]")
    columns: list[str] | None = flag(None, "The columns to keep; by default all")
    fraction: float | None = flag(None, "Its share of the mixture, relative to the others'", minimum=0, maximum=1e12)
    weight: float | None = flag(None, "How many times its rows come in an epoch", minimum=0, maximum=1000)
    head: float | None = flag(None, "Take only this share of its rows, from the first on", minimum=0, maximum=1)
    test_split: str | None = flag(None, "Its split to evaluate on")
    prompt_column: str | None = flag(None, "In place of --prompt_column")
    answer_column: str | None = flag(None, "In place of --answer_column")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None or (isinstance(self.path, str) and not self.path):
            raise UserError("`path` is missing. Give a file, a folder or a Hub id.")
        if isinstance(self.path, int | float):
            raise UserError(f"`path` must be text, not {self.path}. Put it in quotes.")
        for split in (self.split, self.test_split or "test"):
            parse_split(split)
        if self.head is not None and (self.weight is not None or self.fraction is not None):
            raise UserError("`head` and `weight` or `fraction` both say how much to take. Use one, or slice `split`.")
        if isinstance(self.path, Iterator):  # `fraction` reads the rows twice
            object.__setattr__(self, "path", list(self.path))
        if isinstance(self.data_files, Mapping):
            by_split = {str(split): _patterns(files) for split, files in self.data_files.items()}
            object.__setattr__(self, "data_files", by_split)
        elif self.data_files is not None:
            object.__setattr__(self, "data_files", _patterns(self.data_files))
        if not isinstance(self.path, str) and (self.name or self.data_dir or self.data_files):
            raise UserError("`name`, `data_dir` and `data_files` choose among files, but `path` is rows. Drop them.")

    def given_keys(self) -> dict[str, Any]:
        """The keys that have a value. The same entry can be made from them."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def title(self, number: int) -> str:
        """What messages call it, if it is entry `number` of the list."""
        if not isinstance(self.path, str):
            return f"data set {number}"
        files = self.data_files.get(self.split) if isinstance(self.data_files, dict) else self.data_files
        first_file = files[0] if files else None
        split = None if self.split == "train" else self.split
        return (
            f"data set {number} ({', '.join(filter(None, [self.path, self.name, self.data_dir, first_file, split]))})"
        )


def parse_entries(value: Any) -> list[MixtureEntry] | None:
    """The entries in the `value` of `--datasets`: a list, or its JSON. An empty one gives None."""
    if isinstance(value, str):
        try:
            value = None if value.lower() == "none" else json.loads(value, object_pairs_hook=_unique_keys)
        except (ValueError, RecursionError) as error:
            raise UserError(f"--datasets is not valid JSON: {error}. Give a list such as '{_EXAMPLE}'.") from None
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        raise UserError(f"--datasets must be a list, such as '{_EXAMPLE}'. For one data set, give --dataset.")

    entries = []
    for number, item in enumerate(value, 1):
        try:
            entries.append(_parse_entry(item))
        except UserError as error:
            raise UserError(f"In data set {number} of --datasets: {str(error).removeprefix('--')}") from None
    _check_amounts(entries)
    return entries or None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return dict(pairs)


def _parse_entry(item: Any) -> MixtureEntry:
    if isinstance(item, MixtureEntry):
        return item
    if not isinstance(item, Mapping):
        return MixtureEntry(path=item)
    refuse_unknown_keys(item, [key.name for key in fields(MixtureEntry)])
    return MixtureEntry(**item)


def refuse_unknown_keys(item: Mapping[Any, Any], keys: Collection[str]) -> None:
    """Raise for the first key of `item` that is not among `keys`, with a message that follows the item's name."""
    for key in item:
        if key not in keys:
            nearest = get_close_matches(str(key), keys, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"The keys are: {', '.join(keys)}."
            raise UserError(f"there is no key {key!r}. {advice}")


def _patterns(files: Any) -> list[str]:
    items = files if isinstance(files, list | tuple) else [files]
    if not items or not all(item and isinstance(item, str | os.PathLike) for item in items):
        raise UserError("`data_files` must be a file, a list of files, or a mapping from splits to those.")
    return [os.fspath(item) for item in items]


def _check_amounts(entries: list[MixtureEntry]) -> None:
    fractions = [entry.fraction for entry in entries if entry.fraction is not None]
    if fractions and any(entry.weight is not None for entry in entries):
        raise UserError("--datasets has both `fraction` and `weight`, which say the same in two ways. Use one.")
    if fractions and len(fractions) < len(entries):
        raise UserError("Some of --datasets have a `fraction`. Give one to all of them or to none.")
    if entries and all(0 in (entry.fraction, entry.weight, entry.head) for entry in entries):
        raise UserError("Every `fraction`, `weight` or `head` in --datasets is 0, which leaves no rows. Raise one.")
