"""Turning the `dataset_mixture` and `dataset_mixer` of open-r1 and the alignment handbook into `--datasets`.

A `dataset_mixture` shuffles each source with its `seed`, and keeps the first `weight` of it. The older `dataset_mixer`
keeps the first rows of each training split as they come, and evaluates on all of each test split.
"""

from __future__ import annotations

import glob
import json
from collections.abc import Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from algos.data.mixture_entries import parse_entries, refuse_unknown_keys
from algos.data.split_slices import parse_split
from sharding import UserError

MIXTURE_KEYS = ("dataset_mixture", "dataset_mixer", "dataset_splits", "dataset_configs")

_MIXER_SEED = 42  # the handbook's `mix_datasets` has it built in
_ENTRY_KEYS = {"id": "path", "config": "name", "split": "split", "columns": "columns", "weight": "weight"}
_HELD_OUT_FLAGS = ("eval_dataset", "eval_fraction", "test_split_size")
_MIXTURE_EXAMPLE = "{datasets: [{id: a.jsonl, weight: 0.5}], seed: 0}"


def translate_mixture(values: Mapping[str, Any], dataset_overrides: bool = True) -> tuple[dict[str, Any], list[str]]:
    """The flags' `values` with this library's flags in place of `MIXTURE_KEYS`, and a sentence about each change.

    Args:
        values: All flags that were given, by name.
        dataset_overrides: Whether a `dataset_name` or `datasets` among them replaces the mixture. If not, the mixture
            replaces those, as in open-r1.
    """
    given = {key: _from_json(key, values[key]) for key in MIXTURE_KEYS if values.get(key) is not None}
    given = {key: value for key, value in given.items() if value is not None}
    flags = {name: value for name, value in values.items() if name not in MIXTURE_KEYS}
    notes: list[str] = []
    key = next((key for key in ("dataset_mixture", "dataset_mixer") if key in given), None)
    if key is None:
        return flags, [f"{name} has no effect without dataset_mixer." for name in given]
    if "dataset_mixture" in given and "dataset_mixer" in given:
        raise UserError("dataset_mixture and dataset_mixer both say what to train on. Drop one.")

    if key == "dataset_mixture":
        translated = _from_mixture(given[key], notes)
        notes += [f"{name} has no effect without dataset_mixer." for name in given if name != key]
        splits = []
    else:
        splits = _as_list(given.get("dataset_splits", ["train", "test"]))
        translated = _from_mixer(given[key], splits, _as_list(given.get("dataset_configs", [])), notes)
    wants_test_split = any("train" not in split for split in splits)
    if any(_is_given(flags.get(name)) for name in _HELD_OUT_FLAGS):
        translated.pop("test_split_size", None)
        wants_test_split = False

    replacements = [name for name in ("dataset_name", "datasets") if _is_given(flags.get(name))]
    if replacements and dataset_overrides:
        notes = [f"{key} is replaced by --{replacements[-1]}."]
        translated = {name: value for name, value in translated.items() if name == "test_split_size"}
        translated |= _kept_splits(flags, splits, notes)
        is_one_file = replacements == ["dataset_name"] and _has_no_splits(flags["dataset_name"])
        lacks_test_split = is_one_file and "dataset_test_split" not in flags
    else:
        notes += [f"{name} has no effect beside {key}." for name in replacements]
        flags.pop("dataset_name", None)
        _check_entries(key, translated["datasets"])
        notes.insert(0, f"{key} is {', '.join(f'--{name}' for name in translated)}, which take the same rows.")
        lacks_test_split = not any("test_split" in entry for entry in translated["datasets"])
        if "mixture_seed" in flags:
            del translated["mixture_seed"]

    evaluates = flags.get("eval_strategy") not in (None, "no", False) or flags.get("eval_steps") is not None
    if evaluates and wants_test_split and lacks_test_split:
        translated["eval_strategy"] = "no"
        notes.append("Nothing is evaluated, as the data has no test split. Give --eval_dataset or --eval_fraction.")
    return flags | translated, notes


def _from_mixture(mixture: Any, notes: list[str]) -> dict[str, Any]:
    sources = mixture.get("datasets") if isinstance(mixture, Mapping) else None
    if not sources or not isinstance(sources, list | tuple) or not all(isinstance(item, Mapping) for item in sources):
        raise UserError(f"dataset_mixture must have a list of `datasets`, as in {_MIXTURE_EXAMPLE}.")
    _check_keys("dataset_mixture", mixture, ["datasets", "seed", "test_split_size"])

    entries = []
    for number, source in enumerate(sources, 1):
        _check_keys(f"data set {number} of dataset_mixture", source, _ENTRY_KEYS)
        if source.get("id") is None:
            raise UserError(f"Data set {number} of dataset_mixture has no `id`. Give a file, a folder or a Hub id.")
        entry = {_ENTRY_KEYS[key]: value for key, value in ({"weight": 1.0} | dict(source)).items()}
        entries.append(_for_its_source(entry, notes))
    flags = {"datasets": entries, "mixture_seed": mixture.get("seed") or 0}
    if mixture.get("test_split_size") is not None:
        flags["test_split_size"] = mixture["test_split_size"]
    return flags


def _from_mixer(mixer: Any, splits: list[Any], configs: list[Any], notes: list[str]) -> dict[str, Any]:
    if not mixer or not isinstance(mixer, Mapping) or not all(isinstance(share, Real) for share in mixer.values()):
        raise UserError("dataset_mixer must map each data set to the share of it to train on, as in {a.jsonl: 0.5}.")
    if configs and len(configs) != len(mixer):
        raise UserError(f"dataset_configs has {len(configs)} names for {len(mixer)} data sets. Give one for each.")
    for split in splits:
        if not isinstance(split, str) or not ("train" in split or "test" in split):
            raise UserError(f"Each of dataset_splits must have `train` or `test` in its name, and {split!r} has not.")
    train_splits = [split for split in splits if "train" in split]
    test_split = "+".join(split for split in splits if "train" not in split)
    if not train_splits:
        raise UserError("None of dataset_splits has `train` in its name. Add the split to train on.")

    entries = []
    for (path, share), config in zip(mixer.items(), configs or [None] * len(mixer), strict=True):
        if not 0 <= share <= 1:
            raise UserError(
                f"A share in dataset_mixer must be from 0 to 1, and that of {path} is {share}. "
                "To repeat rows, use --datasets with a `weight`."
            )
        for split in train_splits:
            entry = {"path": path, "name": config, "split": split, "head": share}
            if test_split and split == train_splits[0]:
                entry["test_split"] = test_split
            entries.append(_for_its_source(entry, notes))
    return {"datasets": entries, "mixture_seed": _MIXER_SEED}


def _kept_splits(flags: Mapping[str, Any], splits: list[str], notes: list[str]) -> dict[str, str]:
    """The flags that choose those of a recipe's `splits` which `--dataset` has too, as a local copy does."""
    found = [split for split in splits if _has_split(flags.get("dataset_name"), split)]
    by_flag = {
        "dataset_train_split": "+".join(split for split in found if "train" in split),
        "dataset_test_split": "+".join(split for split in found if "train" not in split),
    }
    if _is_given(flags.get("eval_dataset")):  # the flag would name a split of that
        del by_flag["dataset_test_split"]
    kept = {name: split for name, split in by_flag.items() if split not in ("", "train", "test") and name not in flags}
    notes += [f"dataset_splits gives --{name} {split}." for name, split in kept.items()]
    return kept


def _has_split(source: Any, split: str) -> bool:
    if isinstance(source, str | Path):
        return any(Path(source).expanduser().rglob(f"{glob.escape(split)}*"))
    return isinstance(source, Mapping) and split in source


def _for_its_source(entry: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """The given keys of `entry`, without the names of splits if a file has taken the place of a Hub data set."""
    entry = {key: value for key, value in entry.items() if value is not None}
    if not _has_no_splits(entry["path"]):
        return entry
    entry.pop("test_split", None)
    parts = parse_split(str(entry.get("split", "train")))
    names = {part.name for part in parts}
    if len(names) == 1 and names != {"train"}:
        source = entry["path"] if isinstance(entry["path"], str) else "A list of rows"
        notes.append(f"{source} has no splits, so its rows stand for {parts[0].name}.")
        entry["split"] = "+".join(f"train{part.bounds}" for part in parts)
    return entry


def _has_no_splits(source: Any) -> bool:
    if isinstance(source, str | Path):
        return Path(source).expanduser().is_file()
    return not isinstance(source, Mapping)


def _check_keys(where: str, mapping: Mapping[Any, Any], keys: Collection[str]) -> None:
    try:
        refuse_unknown_keys(mapping, keys)
    except UserError as error:
        raise UserError(f"In {where}: {error}") from None


def _check_entries(key: str, entries: list[dict[str, Any]]) -> None:
    """Raise now what `--datasets` would raise later, under the key that the user has written."""
    try:
        parse_entries(entries)
    except UserError as error:
        raise UserError(str(error).replace("--datasets", key)) from None


def _from_json(key: str, value: Any) -> Any:
    """On the command line, a mapping or a list is JSON."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("none", "null"):
        return None
    if not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--{key} is not valid JSON: {error}.") from None


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_given(value: Any) -> bool:
    """False for a flag's neutral values. A `Dataset` cannot be compared with those."""
    is_scalar = isinstance(value, str | Real)
    return value is not None and not (is_scalar and value in (0, "", "none", "None"))
