"""Reading rows, one at a time, from a file, a folder, the Hub or an object. No value's type is ever guessed."""

from __future__ import annotations

import glob
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from algos.data.csv_reader import read_table
from algos.data.json_reader import read_json
from algos.data.raw_rows import RawRow, to_raw_row
from algos.data.seed_rows import names_seeds, read_seeds
from algos.data.split_slices import SplitSlice, parse_split
from algos.data.text_encoding import open_text
from rollout import BadRow
from sharding import UserError, explain_hub_outage, first_line

log = logging.getLogger("policy_zoo")

RawRows = Iterator[RawRow | BadRow]

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BUILDERS = ("json", "csv", "parquet")  # what `datasets.load_dataset` takes as a path for loose files
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json"}
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")  # `name` or `owner/name`
_MAX_LOGGED_FILES = 5
_PARQUET_BATCH_ROWS = 256
_PARQUET_BATCH_BYTES = 16 << 20

_SPLIT_NAMES = {"train", "validation", "valid", "val", "dev", "eval", "test"}
_SPLIT_SPELLING = re.compile(r"^(train|test|val|dev|eval)(ing|uation)?(set|data)?$")  # `training`, `testset`
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


class NoSuchSplit(UserError):
    """The data set at `source` exists, but does not have the requested `split`."""

    def __init__(self, source: str, split: str) -> None:
        super().__init__(f"{source} has no {split!r} split. Check --dataset_train_split and --dataset_test_split.")


@dataclass(frozen=True)
class DatasetReader:
    """Reads one split of a data set, from any kind of source.

    Attributes:
        split: The split to read, such as `train`, or slices of splits, such as `train[:5%]+test`.
        config: The Hub configuration, or the sub-folder of a local folder.
        encoding: The encoding of text files, or None to detect it for each file.
        known_columns: Column names in lower case, by which a table's header is told from title rows above it.
        unsplit_ok: Whether a source that has no splits gives all of its rows. If not, it raises `NoSuchSplit`.
        data_dir: The folder inside the source that has the files.
        data_files: Patterns of the files to read, which are then the `train` split, or such a list for each split.
        exact_split: Whether a folder's files that are named as just this split leave out others with its words.
    """

    split: str
    config: str | None = None
    encoding: str | None = None
    known_columns: Collection[str] = ()
    unsplit_ok: bool = True
    data_dir: str | None = None
    data_files: list[str] | dict[str, list[str]] | None = None
    exact_split: bool = False

    def read(self, source: Any, name: str = "the data set") -> RawRows:
        """The rows of `source`: a path, a Hub id, a `Dataset`, a `DatasetDict` or an iterable of dicts.

        A missing source or split raises at once. A fault inside a file shows only when its rows are reached.
        `name` is what messages call a source that is an object.
        """
        parts = parse_split(self.split)
        if len(parts) == 1 and not parts[0].bounds:
            return self._read_split(source, name)
        if isinstance(source, Iterator):  # it is read more than once
            source = list(source)
        return chain.from_iterable([self._read_slice(source, name, part, len(parts) == 1) for part in parts])

    def _read_slice(self, source: Any, name: str, part: SplitSlice, is_only_part: bool) -> RawRows:
        """The rows of a source without splits are its `train` split, so that slices of one file can train and test."""
        reader = replace(self, split=part.name, unsplit_ok=part.name == "train" or (self.unsplit_ok and is_only_part))
        rows = reader.read(source, name)
        if not part.bounds:
            return rows

        def sliced_rows() -> RawRows:
            count = sum(1 for _ in islice(rows, part.rows_to_count))
            indices = part.indices(count)
            if not indices and is_only_part:
                raise UserError(f"The slice {part} has none of the split's {count} rows. Widen it.")
            yield from islice(reader.read(source, name), indices.start, indices.stop)

        return sliced_rows()

    def _read_split(self, source: Any, name: str) -> RawRows:
        if not isinstance(source, str):
            return self._read_object(name, source)
        if self.data_dir or self.data_files:
            return self._read_chosen_files(source)
        path = Path(source).expanduser()
        if self.config and (path / self.config).is_dir():
            path /= self.config
        elif self.config and path.exists():
            log.warning("--dataset_config has no effect on %s, which has no sub-folder %r.", path, self.config)

        if path.is_dir():
            return self._read_folder(path)
        if path.exists() or names_seeds(source):
            if not self.unsplit_ok:
                raise NoSuchSplit(source, self.split)
            return self._read_file(path, _format_of(path.name)) if path.exists() else read_seeds(source)
        if source in _BUILDERS:
            raise UserError(f"{source!r} names a format. Give the file, or in --datasets give `data_files` too.")
        if _format_of(source) in _FORMATS or not _HUB_ID.fullmatch(source):
            raise UserError(f"There is no file or folder {source!r}. Check the path.")
        return self.hub(source)

    def _read_chosen_files(self, source: str) -> RawRows:
        """The rows that `data_dir` and `data_files` choose. Under a builder's name, they start from here."""
        root = Path() if source in _BUILDERS else Path(source).expanduser()
        by_split = self.data_files if isinstance(self.data_files, dict) else {"train": self.data_files or []}
        patterns = by_split.get(self.split, [])
        if self.data_files and not patterns:
            raise NoSuchSplit(source, self.split)
        if (not root.exists() and _HUB_ID.fullmatch(source)) or any("://" in pattern for pattern in patterns):
            return self.hub(source)
        if self.config and (root / self.config).is_dir():
            root /= self.config
        folder = root / Path(self.data_dir or "").expanduser()
        if not folder.is_dir():
            raise UserError(f"There is no folder {str(folder)!r}. Check `path` and `data_dir`.")
        if not patterns:
            return self._read_folder(folder)

        paths = [path for pattern in patterns for path in _matching_files(folder, pattern)]
        formats = [_format_of(path.name) for path in paths]
        if source in _BUILDERS:
            formats = [found if found in _FORMATS else f".{source}" for found in formats]
        return chain.from_iterable(map(self._read_file, paths, formats))

    def hub(self, name: str) -> RawRows:
        """The rows of the Hub data set `name`.

        Plain CSV and JSON files are only downloaded and then read as local files, because `datasets` would guess
        their types and turn `007` into 7.
        """
        no_file = f"If you meant a file or folder, there is none at {Path(name).absolute()}."
        try:
            with explain_hub_outage(f"Cannot load the data set {name!r}", no_file):
                return self._download(name)
        except UserError:
            raise
        except (OSError, ValueError) as error:
            raise UserError(
                f"{name!r} is no file or folder, and the Hub did not give it: {first_line(error)}\n"
                "Check the name and --dataset_config."
            ) from error

    def _download(self, name: str) -> RawRows:
        from datasets import DownloadManager, load_dataset, load_dataset_builder

        chosen = {"data_dir": self.data_dir, "data_files": self.data_files}
        files_options = {key: value for key, value in chosen.items() if value}
        builder = load_dataset_builder(name, self.config, **files_options)
        files_by_split = builder.config.data_files
        if files_by_split and self.split not in files_by_split:
            raise NoSuchSplit(name, self.split)
        urls = list(files_by_split[self.split]) if files_by_split else []
        formats = [_format_of(url) for url in urls]
        # With `field`, the rows are nested under one key of a JSON document.
        is_plain = builder.name in ("csv", "json") and not getattr(builder.config, "field", None)
        if not (urls and is_plain and set(formats).issubset(_FORMATS)):
            return self._read_object(name, load_dataset(name, self.config, **files_options))
        paths = DownloadManager().download(urls)
        files = zip(paths, formats, strict=True)  # a downloaded file's own name has no extension
        return chain.from_iterable(self._read_file(Path(path), file_format) for path, file_format in files)

    def _read_file(self, path: Path, file_format: str) -> RawRows:
        if file_format not in _FORMATS:
            raise UserError(f"Cannot tell the format of {path}. Save it as one of: {', '.join(_FORMATS)}.")
        try:
            if file_format == ".parquet":
                yield from _read_parquet(path)
            elif file_format in (".csv", ".tsv"):
                with open_text(path, self.encoding) as file:
                    yield from read_table(file, path, self.known_columns)
            else:
                with open_text(path, self.encoding) as file:
                    yield from read_json(file, path)
        except UserError:
            raise
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise _unreadable(path, error) from error

    def _read_object(self, name: str, data: Any) -> RawRows:
        """The rows of an iterable, or of one split in a mapping of splits. `name` is for messages."""
        if isinstance(data, Mapping) and self.split in data:
            data = data[self.split]
        elif isinstance(data, Mapping) or not self.unsplit_ok:
            raise NoSuchSplit(name, self.split)
        is_dataframe = hasattr(data, "iloc")  # iterating over one gives its column names
        if is_dataframe or not isinstance(data, Iterable):
            raise UserError(f"The data set is a {type(data).__name__}. Give a path, a Dataset or a list of dicts.")
        return _numbered_rows(name, data, from_arrow=hasattr(data, "features"))  # as a `datasets` object has

    def _read_folder(self, folder: Path) -> RawRows:
        is_from_save_to_disk = (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()
        if is_from_save_to_disk:
            return self._read_object(str(folder), _load_from_disk(folder))
        if (folder / self.split / "state.json").exists():  # each split was saved by itself
            return _numbered_rows(str(folder / self.split), _load_from_disk(folder / self.split), from_arrow=True)

        names = self._files_of_split(folder)
        _refuse_duplicate_rows(folder, names)
        log.info("Reading %d file(s) in %s: %s.", len(names), folder, _listing(names))
        return chain.from_iterable(self._read_file(folder / name, _format_of(name)) for name in names)

    def _files_of_split(self, folder: Path) -> list[str]:
        """The data files that have the split's name in their path, or all of them if none names any split."""
        all_names = _data_files(folder)
        split_words = _words(self.split)
        names = [name for name in all_names if split_words <= _words(name)]
        others = [name for name in names if not _is_named_as(self.split, name)]
        if 0 < len(others) < len(names):
            if self.exact_split:
                log.info("In %s, the split %r leaves out %s.", folder, self.split, _listing(others))
                return [name for name in names if name not in others]
            log.warning(
                "In %s, the split %r also takes %s. For the files of just that name, give the folder in --datasets.",
                *(folder, self.split, _listing(others)),
            )
        if names:
            return names
        if not self.unsplit_ok or any(_names_a_split(name) for name in all_names):
            raise NoSuchSplit(str(folder), self.split)
        return all_names


def _format_of(name: str) -> str:
    """A file name's extension in lower case, without any `.gz` after it."""
    return Path(name.lower().removesuffix(".gz")).suffix


def _numbered_rows(source: str, values: Iterable[Any], from_arrow: bool) -> RawRows:
    return (to_raw_row(f"{source}, row {number}", value, from_arrow) for number, value in enumerate(values, 1))


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read {path}: {first_line(error)}. Check that it is complete.")


def _read_parquet(path: Path) -> RawRows:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as table:
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        batch_size = min(_PARQUET_BATCH_ROWS, 1 + _PARQUET_BATCH_BYTES // max(1, row_bytes))
        batches = table.iter_batches(batch_size=batch_size)
        values = chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from _numbered_rows(str(path), values, from_arrow=True)


def _load_from_disk(folder: Path) -> Any:
    from datasets import load_from_disk

    try:
        return load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise _unreadable(folder, error) from error


def _data_files(folder: Path) -> list[str]:
    """The sorted relative paths of the data files at any depth in `folder`, without hidden ones."""
    names = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        is_hidden = any(component.startswith(".") for component in relative.parts)
        is_data = _format_of(path.name) in _FORMATS and path.name not in _METADATA_FILES
        if is_data and not is_hidden and path.is_file():
            names.append(str(relative))
    return names


def _matching_files(folder: Path, pattern: str) -> list[Path]:
    """The file of that name in `folder`, or else those that `pattern` matches there, in order."""
    expanded = Path(pattern).expanduser()
    if (folder / expanded).is_file():
        return [folder / expanded]
    paths = [folder / name for name in sorted(glob.glob(str(expanded), root_dir=folder, recursive=True))]
    files = [path for path in paths if path.is_file()]
    if not files:
        raise UserError(f"No file matches {pattern!r} in {folder.absolute()}. Check `data_files`.")
    return files


def _words(text: str) -> set[str]:
    """The lower-case words and numbers in a path. `trainset`, `training` and `myTrain1` all have the word `train`."""
    spaced = _CAMEL_CASE_BOUNDARY.sub(" ", text).lower()
    return {_SPLIT_SPELLING.sub(r"\1", word) for word in re.findall(r"[a-z]+|\d+", spaced)}


def _is_named_as(split: str, name: str) -> bool:
    """Whether the file `name` is of just this `split`, and not of `chat_no_think` for `chat_think`."""
    is_hub_shard = re.search(rf"(^|/){re.escape(split)}-\d+-of-\d+[^/]*$", name)
    has_whole_name = re.search(rf"(^|/){re.escape(split)}([-_]\d+)?[./]", name)
    # To `datasets` too, `train.csv` and `train_more.csv` are one split.
    return bool(is_hub_shard or (has_whole_name and len(_words(split)) > 1))


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LOGGED_FILES]) + (", ..." if len(names) > _MAX_LOGGED_FILES else "")


def _names_a_split(text: str) -> bool:
    return bool(_words(text) & _SPLIT_NAMES)


def _refuse_duplicate_rows(folder: Path, names: list[str]) -> None:
    """Refuse files that look like the same split in several configurations, or in several formats."""
    split_files = [Path(name) for name in names if _names_a_split(Path(name).name)]
    sub_folders = {file.parent.parts[:1] for file in split_files}
    if len(sub_folders) > 1:
        raise UserError(
            f"{folder} has that split in several places, {min(names)} and {max(names)}. Give one of the "
            f"{len(sub_folders)} sub-folders as --dataset_config, or a file."
        )
    without_extensions = {Path(name.removesuffix(".gz")).with_suffix("") for name in names}
    if len(without_extensions) < len(names):
        raise UserError(f"{folder} seems to have the same rows in two formats. Give one of its files.")
