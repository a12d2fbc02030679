"""Mixing several data sets into one, by TRL's `fraction` or by `weight`."""

from __future__ import annotations

import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice

from algos.data.dataset_stats import DatasetStats
from algos.data.mixture_entries import MixtureEntry
from algos.data.preprocessing import DatasetPreprocessor
from algos.data.raw_rows import RawRow
from algos.data.sources import DatasetReader, NoSuchSplit, RawRows
from algos.data.tokenized_dataset import TokenizedDataset
from rollout import BadRow
from sharding import UserError


@dataclass(frozen=True)
class MixedRows:
    """The tokenized rows of one or more sources, before any are held out.

    Attributes:
        rows: Each row once, source after source.
        epoch: The indices of the `rows` that make an epoch. A `weight` repeats some, or leaves some out.
        stats: Those of each source that has rows in `rows`, in that order.
    """

    rows: TokenizedDataset
    epoch: Sequence[int]
    stats: list[DatasetStats]


class Mixture:
    """Opens each of `entries` at once, so that a missing one shows before any time is spent on tokenizing.

    Args:
        entries: Those of `--datasets`.
        encoding: The encoding of text files, or None to detect it.
        known_columns: The names by which a table's header is recognized, in lower case.
    """

    def __init__(self, entries: Sequence[MixtureEntry], encoding: str | None, known_columns: frozenset[str]) -> None:
        self._entries = {entry.title(number): entry for number, entry in enumerate(entries, 1)}
        self._encoding = encoding
        self._known_columns = known_columns
        self._opened = {title: self._open(title) for title in self._entries}

    @property
    def titles(self) -> list[str]:
        """What messages call the sources."""
        return list(self._entries)

    def load(self, preprocessor: DatasetPreprocessor, seed: int) -> MixedRows:
        """Tokenize each source with its own column layout. `seed` chooses the rows that a part of a `weight` takes."""
        limits = self._limits_by_fraction()
        parts: list[TokenizedDataset] = []
        all_stats = []
        epoch = array("q")
        for number, (title, entry) in enumerate(self._entries.items()):
            if entry.weight == 0 or limits.get(title) == 0:
                continue
            options = replace(
                preprocessor.options,
                prompt_column=entry.prompt_column or preprocessor.options.prompt_column,
                answer_column=entry.answer_column or preprocessor.options.answer_column,
            )
            raw_rows: RawRows = islice(self._opened[title], limits.get(title))
            if entry.columns is not None:
                raw_rows = _select_columns(raw_rows, entry.columns)
            with _naming(title):
                part, stats = replace(preprocessor, options=options).run(raw_rows, preprocessor.purpose, title)
            start = sum(map(len, parts))
            stream = random.Random(f"mixture {seed} {number}")
            epoch.extend(_repeated(range(start, start + len(part)), entry.weight or 1, stream))
            parts.append(part)
            all_stats.append(stats)

        rows = TokenizedDataset(chain.from_iterable(parts))
        for part in parts:
            part.close()
        return MixedRows(rows, epoch, all_stats)

    def _open(self, title: str) -> RawRows:
        entry = self._entries[title]
        named = [*(entry.columns or []), entry.prompt_column, entry.answer_column]
        reader = DatasetReader(
            entry.split,
            entry.name,
            self._encoding,
            self._known_columns | {name.lower().partition(".")[0] for name in named if name},
            unsplit_ok=entry.split == "train",
            data_dir=entry.data_dir,
            data_files=entry.data_files,
        )
        with _naming(title):
            try:
                return reader.read(entry.path, title)
            except NoSuchSplit as error:
                raise UserError(f"There is no {entry.split!r} split. Check its `split`.") from error

    def _limits_by_fraction(self) -> dict[str, int]:
        """How many of its first rows each source gives to the largest mixture that has the shares and repeats none."""
        fractions = {title: entry.fraction for title, entry in self._entries.items() if entry.fraction is not None}
        if not fractions:
            return {}
        shares = {title: fraction / sum(fractions.values()) for title, fraction in fractions.items()}
        total = min(self._count(title) / share for title, share in shares.items() if share)
        return {title: round(share * total) for title, share in shares.items()}

    def _count(self, title: str) -> int:
        raw_rows = self._open(title)
        with _naming(title):
            count = sum(1 for _ in raw_rows)
            if not count:
                raise UserError("The training data has no rows. Check the data set.")
        return count


@contextmanager
def _naming(title: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {title}: {error}") from error


def _repeated(indices: range, weight: float, stream: random.Random) -> list[int]:
    """All `indices` once for each whole unit of `weight`, and a random sample of them for the rest. At least one."""
    repeats, rest = divmod(max(1, round(weight * len(indices))), len(indices))
    return [*indices] * repeats + sorted(stream.sample(indices, rest))


def _select_columns(raw_rows: RawRows, columns: list[str]) -> RawRows:
    """A row may lack one of the `columns`, as a line of JSON can. A column that all rows lack is a mistake."""
    seen: dict[str, None] = {}
    for row in raw_rows:
        if isinstance(row, RawRow):
            seen |= dict.fromkeys(row.columns)
            kept = {name: row.columns[name] for name in columns if name in row.columns}
            yield row._replace(columns=kept) if kept else BadRow(row.where, "has none of the `columns`.")
        else:
            yield row
    missing = [name for name in columns if name not in seen]
    if seen and missing:
        raise UserError(f"There is no column {missing[0]!r} among: {', '.join(islice(seen, 50))}. Check `columns`.")
