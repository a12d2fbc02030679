"""Reading rows from a file, a folder, the Hub or an object. Values in text files are never retyped."""

from __future__ import annotations

import csv
import gzip
import io
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sharding.errors import UserError, first_line

log = logging.getLogger("policy_zoo")

_SPLIT_NAMES = {"train", "validation", "valid", "val", "dev", "eval", "test"}


class Record(NamedTuple):
    where: str  # for messages
    columns: dict[str, Any]


class NoSuchSplit(UserError):
    def __init__(self, source: str, split: str) -> None:
        super().__init__(f"{source} has no {split!r} split. Check --dataset_train_split and --dataset_test_split.")


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, Mapping):
        raise UserError(f"{where} is a {type(value).__name__}. Each row must be an object with named columns.")
    return Record(where, dict(value))


def _numbered(source: str, rows: Iterable[Any]) -> Iterator[Record]:
    return (_record(f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _text(path: Path) -> str:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not UTF-8. Save the file as UTF-8.") from error


def _parse(path: Path, text: str, first: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first + error.lineno - 1
        raise UserError(f"{path}, line {line} is not valid JSON: {error.msg}. Mend or remove it.") from error


def _read_json(path: Path) -> Iterator[Record]:
    text = _text(path)
    if text.lstrip().startswith("["):
        yield from _numbered(str(path), _parse(path, text, 1))
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield _record(f"{path}, line {number}", _parse(path, line.rstrip(), number))


def _read_table(path: Path) -> Iterator[Record]:
    text = _text(path)
    delimiter = max(",\t;", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    header = [name.strip() for name in next(rows, [])]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} has two columns called {repeated[0]!r}. Rename one.")
    for cells in rows:
        where = f"{path}, line {reader.line_num}"
        if len(cells) != len(header):
            raise UserError(
                f"{where} has {len(cells)} cells under a header of {len(header)}. "
                f"The first line must be the header, and a cell that holds {delimiter!r} needs quotes."
            )
        yield Record(where, {name: cell for name, cell in zip(header, cells, strict=True) if name})


def _read_parquet(path: Path) -> Iterator[Record]:
    from pyarrow import parquet

    return _numbered(str(path), parquet.read_table(path).to_pylist())


_READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path) -> list[Record]:
    if _format(path) not in _READERS:
        raise UserError(f"Cannot tell the format of {path}. Use one of: {', '.join(_READERS)}.")
    try:
        return list(_READERS[_format(path)](path))
    except UserError:
        raise
    except (OSError, EOFError, ValueError, RecursionError, csv.Error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check that it is whole and well-formed.") from error


def _read_object(name: str, data: Any, split: str, unsplit_ok: bool) -> list[Record]:
    if isinstance(data, Mapping) and split in data:
        return list(_numbered(name, data[split]))
    if isinstance(data, Mapping) or not unsplit_ok:
        raise NoSuchSplit(name, split)
    if not isinstance(data, Iterable):
        raise UserError(f"The data set is a {type(data).__name__}. Give a path, a Dataset or a list of dicts.")
    return list(_numbered(name, data))


def _read_folder(folder: Path, split: str, unsplit_ok: bool) -> list[Record]:
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        from datasets import load_from_disk

        return _read_object(str(folder), load_from_disk(str(folder)), split, unsplit_ok)
    words = {
        path: set(re.split(r"[^a-z0-9]+", str(path.relative_to(folder)).lower()))
        for path in sorted(folder.rglob("*"))
        if _format(path) in _READERS and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }
    files = [path for path in words if set(re.split(r"[^a-z0-9]+", split.lower())) <= words[path]]
    if not files:
        if not unsplit_ok or any(found & _SPLIT_NAMES for found in words.values()):
            raise NoSuchSplit(str(folder), split)
        files = list(words)
    names = [str(path.relative_to(folder)) for path in files]
    log.info("Reading %d file(s) in %s: %s.", len(files), folder, ", ".join(names[:5] + ["..."] * (len(names) > 5)))
    return [record for path in files for record in _read_file(path)]


def _read_hub(name: str, config: str | None, split: str) -> list[Record]:
    from datasets import load_dataset

    try:
        splits = load_dataset(name, config)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name!r} is no file or folder, and the Hub did not give it: {first_line(error)}\n"
            "Check the name and --dataset_config."
        ) from error
    return _read_object(name, splits, split, unsplit_ok=False)


def read_records(source: Any, split: str, config: str | None = None, unsplit_ok: bool = True) -> list[Record]:
    """The rows of `split`. A source with no splits gives all of its rows if `unsplit_ok`."""
    if not isinstance(source, str):
        return _read_object("the data set", source, split, unsplit_ok)
    path = Path(source).expanduser()
    if config and (path / config).is_dir():
        path /= config
    elif config and path.exists():
        log.warning("--dataset_config has no effect on %s, which has no sub-folder %r.", path, config)
    if path.is_dir():
        return _read_folder(path, split, unsplit_ok)
    if path.exists():
        if not unsplit_ok:
            raise NoSuchSplit(source, split)
        return _read_file(path)
    if _format(path) in _READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise UserError(f"There is no file or folder {source!r}. Check the path.")
    return _read_hub(source, config, split)
