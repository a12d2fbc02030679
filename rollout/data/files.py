"""Reading rows, one at a time, from a file, a folder, the Hub or an object. No value is ever retyped."""

from __future__ import annotations

import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from rollout.data.json_rows import read_json
from rollout.data.records import BadRow, Record, record
from rollout.data.tables import read_table
from rollout.data.text import open_text
from sharding.errors import UserError, first_line

log = logging.getLogger("policy_zoo")

Records = Iterator[Record | BadRow]

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SPLIT_NAMES = {"train", "validation", "valid", "val", "dev", "eval", "test"}
_NOT_DATA = {"dataset_info.json", "dataset_infos.json"}


class NoSuchSplit(UserError):
    def __init__(self, source: str, split: str) -> None:
        super().__init__(f"{source} has no {split!r} split. Check --dataset_train_split and --dataset_test_split.")


def _format(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _numbered(source: str, rows: Iterable[Any]) -> Records:
    return (record(f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _words(text: str) -> set[str]:
    """`trainset`, `training` and `train1` all have the word `train`."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return {re.sub(r"^(train|test|val|dev|eval)(ing|uation)?(set|data)?$", r"\1", word) for word in words}


@dataclass(frozen=True)
class Reader:
    split: str
    config: str | None = None
    encoding: str | None = None
    known_columns: Collection[str] = ()
    unsplit_ok: bool = True  # a source with no splits gives all of its rows

    def read(self, source: Any) -> Records:
        """A missing source or split raises here, and a fault inside a file once its rows are read."""
        if not isinstance(source, str):
            return self._object("the data set", source)
        path = Path(source).expanduser()
        if self.config and (path / self.config).is_dir():
            path /= self.config
        elif self.config and path.exists():
            log.warning("--dataset_config has no effect on %s, which has no sub-folder %r.", path, self.config)
        if path.is_dir():
            return self._folder(path)
        if path.exists():
            if not self.unsplit_ok:
                raise NoSuchSplit(source, self.split)
            return self._file(path, _format(path.name))
        if _format(source) in _FORMATS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
            raise UserError(f"There is no file or folder {source!r}. Check the path.")
        return self.hub(source)

    def hub(self, name: str) -> Records:
        from datasets import DownloadManager, load_dataset, load_dataset_builder

        try:
            builder = load_dataset_builder(name, self.config)
            if (splits := builder.config.data_files) and self.split not in splits:
                raise NoSuchSplit(name, self.split)
            urls = list(splits[self.split]) if splits else []
            is_plain = builder.name in ("csv", "json") and not getattr(builder.config, "field", None)
            if not (urls and is_plain and all(_format(url) in _FORMATS for url in urls)):
                return self._object(name, load_dataset(name, self.config))
            paths = DownloadManager().download(urls)  # for our own readers, as those of datasets guess types
        except UserError:
            raise
        except (OSError, ValueError) as error:
            raise UserError(
                f"{name!r} is no file or folder, and the Hub did not give it: {first_line(error)}\n"
                "Check the name and --dataset_config."
            ) from error
        return chain.from_iterable(self._file(Path(path), _format(url)) for path, url in zip(paths, urls, strict=True))

    def _file(self, path: Path, kind: str) -> Records:
        if kind not in _FORMATS:
            raise UserError(f"Cannot tell the format of {path}. Save it as one of: {', '.join(_FORMATS)}.")
        try:
            if kind == ".parquet":
                from pyarrow import parquet

                with parquet.ParquetFile(path) as table:
                    batches = table.iter_batches(batch_size=256)
                    yield from _numbered(str(path), chain.from_iterable(batch.to_pylist() for batch in batches))
            else:
                with open_text(path, self.encoding) as file:
                    yield from read_table(file, path, self.known_columns) if "sv" in kind else read_json(file, path)
        except UserError:
            raise
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}. Check that it is whole.") from error

    def _object(self, name: str, data: Any) -> Records:
        if isinstance(data, Mapping) and self.split in data:
            data = data[self.split]
        elif isinstance(data, Mapping) or not self.unsplit_ok:
            raise NoSuchSplit(name, self.split)
        if not isinstance(data, Iterable) or hasattr(data, "iloc"):
            raise UserError(f"The data set is a {type(data).__name__}. Give a path, a Dataset or a list of dicts.")
        return _numbered(name, data)

    def _folder(self, folder: Path) -> Records:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            from datasets import load_from_disk

            try:
                saved = load_from_disk(str(folder))
            except (OSError, ValueError, KeyError) as error:
                raise UserError(f"Cannot read {folder}: {first_line(error)}. Check that it is whole.") from error
            return self._object(str(folder), saved)
        inside = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
        visible = [path for path in inside if not any(part.startswith(".") for part in path.parts)]
        every = [str(path) for path in visible if _format(path.name) in _FORMATS and path.name not in _NOT_DATA]
        if not (names := [name for name in every if _words(self.split) <= _words(name)]):
            if not self.unsplit_ok or any(_words(name) & _SPLIT_NAMES for name in every):
                raise NoSuchSplit(str(folder), self.split)
            names = every
        if len(kinds := {Path(name).parent.parts[:1] for name in names if _words(Path(name).name) & _SPLIT_NAMES}) > 1:
            raise UserError(
                f"{folder} has that split in several places, {min(names)} and {max(names)}. Give one of the "
                f"{len(kinds)} sub-folders as --dataset_config, or a file."
            )
        if len({Path(name.removesuffix(".gz")).with_suffix("") for name in names}) < len(names):
            raise UserError(f"{folder} seems to have the same rows in two formats. Give one of its files.")
        log.info("Reading %d file(s) in %s: %s.", len(names), folder, ", ".join(names[:5] + ["..."] * (len(names) > 5)))
        return chain.from_iterable(self._file(folder / name, _format(name)) for name in names)
