"""Mixing several data sets into one, by TRL's `fraction` or by `weight`."""

from __future__ import annotations

import logging
import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, compress, islice

import numpy as np

from algos.data.dataset_stats import DatasetStats
from algos.data.mixture_entries import MixtureEntry
from algos.data.preprocessing import DatasetPreprocessor
from algos.data.raw_rows import RawRow
from algos.data.seeded_order import groups_of, shuffled, train_and_test
from algos.data.sources import DatasetReader, NoSuchSplit, RawRows
from algos.data.tokenized_dataset import TokenizedDataset, joined
from rollout import BadRow
from sharding import UserError

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True)
class MixedRows:
    """The tokenized rows of one or more sources, before any are held out.

    Attributes:
        rows: Each row once, source after source.
        epoch: The indices of the `rows` that make an epoch. A `weight` repeats some, or leaves some out.
        stats: Those of each source that has rows in `rows`, in that order.
        split: The indices to train on and those to evaluate on, if `--mixture_seed` has divided the epoch already.
    """

    rows: TokenizedDataset
    epoch: Sequence[int]
    stats: list[DatasetStats]
    split: tuple[Sequence[int], Sequence[int]] | None = None


class Mixture:
    """Opens each of `entries` at once, so that a missing one shows before any time is spent on tokenizing.

    Args:
        entries: Those of `--datasets`.
        encoding: The encoding of text files, or None to detect it.
        known_columns: The names by which a table's header is recognized, in lower case.
    """

    def __init__(self, entries: Sequence[MixtureEntry], encoding: str | None, known_columns: frozenset[str]) -> None:
        self._entries = {entry.title(number): entry for number, entry in enumerate(entries, 1)}
        self._tested = {
            replace(entry, split=entry.test_split).title(number): entry
            for number, entry in enumerate(entries, 1)
            if entry.test_split
        }
        self._encoding = encoding
        self._known_columns = known_columns
        self._opened = {title: self._open(title) for title in self._entries}

    @property
    def titles(self) -> list[str]:
        """What messages call the sources."""
        return list(self._entries)

    def load(self, preprocessor: DatasetPreprocessor, seed: int) -> MixedRows:
        """Tokenize each source with its own column layout. `seed` chooses the rows that a part of a `weight` takes."""
        limits = self._limits_by_fraction() | self._limits_by_head()
        if preprocessor.options.mixture_seed is not None:
            return self._load_in_seeded_order(preprocessor, preprocessor.options.mixture_seed, limits)
        parts: list[TokenizedDataset] = []
        all_stats = []
        epoch = array("q")
        for number, (title, entry) in enumerate(self._entries.items()):
            if entry.weight == 0 or limits.get(title) == 0:
                continue
            raw_rows = islice(self._opened[title], limits.get(title))
            part, stats = self._tokenize(title, raw_rows, preprocessor, preprocessor.purpose)
            start = sum(map(len, parts))
            stream = random.Random(f"mixture {seed} {number}")
            epoch.extend(_repeated(range(start, start + len(part)), entry.weight or 1, stream))
            parts.append(part)
            all_stats.append(stats)
        return MixedRows(_all_rows(parts), epoch, all_stats)

    def open_test_splits(self) -> dict[str, RawRows]:
        """The rows of each `test_split`, by what messages call it. It is empty if no source has one."""
        return {title: self._open(title, "test_split") for title in self._tested}

    def load_test_splits(
        self, opened: dict[str, RawRows], preprocessor: DatasetPreprocessor
    ) -> tuple[TokenizedDataset, list[DatasetStats]]:
        """Tokenize what `open_test_splits` has `opened` into one data set, and give the stats of each source."""
        loaded = [self._tokenize(title, raw_rows, preprocessor, "evaluation") for title, raw_rows in opened.items()]
        return joined([part for part, _ in loaded]), [stats for _, stats in loaded]

    def _load_in_seeded_order(self, preprocessor: DatasetPreprocessor, seed: int, limits: dict[str, int]) -> MixedRows:
        """Choose, shuffle and divide the raw rows as `datasets` would, so that dropping a row moves no other."""
        parts = []
        all_stats: list[DatasetStats] = []
        rows_by_source = []  # numbers of raw rows, which count those that are tokenized, over all sources
        groups_by_source = []  # for each group, such a number
        for title, entry in self._entries.items():
            count = limits[title] if title in limits else self._count(title)
            taken = np.arange(count)
            if entry.weight is not None:
                taken = np.resize(shuffled(count, seed), int(entry.weight * count))
            if not len(taken):
                continue
            raw_rows = compress(self._opened[title], np.bincount(taken))
            part, stats = self._tokenize(title, raw_rows, preprocessor, preprocessor.purpose)
            start = sum(earlier.rows_read for earlier in all_stats)
            rows_by_source.append(start + np.unique(taken, return_inverse=True)[1])
            groups_by_source.append(start + np.asarray(stats.row_numbers))
            parts.append(part)
            all_stats.append(stats)

        rows = _all_rows(parts)
        row_of_group = np.concatenate(groups_by_source)
        mixed = np.concatenate(rows_by_source)
        mixed = mixed[shuffled(len(mixed), seed)]
        split = None
        if preprocessor.options.test_split_size:
            train, held = train_and_test(mixed, preprocessor.options.test_split_size, seed)
            train = train[~np.isin(train, held)]  # a `weight` above 1 repeats rows
            held = np.array(list(dict.fromkeys(held)))
            split = (groups_of(train, row_of_group).tolist(), groups_of(held, row_of_group).tolist())
            _check_split(*split, all_stats)
        return MixedRows(rows, array("q", groups_of(mixed, row_of_group)), all_stats, split)

    def _tokenize(
        self, title: str, raw_rows: RawRows, preprocessor: DatasetPreprocessor, purpose: str
    ) -> tuple[TokenizedDataset, DatasetStats]:
        entry = self._entries.get(title) or self._tested[title]
        options = replace(
            preprocessor.options,
            prompt_column=entry.prompt_column or preprocessor.options.prompt_column,
            answer_column=entry.answer_column or preprocessor.options.answer_column,
        )
        if entry.columns is not None:
            raw_rows = _select_columns(raw_rows, entry.columns)
        with _naming(title):
            return replace(preprocessor, options=options).run(raw_rows, purpose, title)

    def _open(self, title: str, split_key: str = "split") -> RawRows:
        entry = self._entries.get(title) or self._tested[title]
        split = getattr(entry, split_key)
        named = [*(entry.columns or []), entry.prompt_column, entry.answer_column]
        reader = DatasetReader(
            split,
            entry.name,
            self._encoding,
            self._known_columns | {name.lower().partition(".")[0] for name in named if name},
            unsplit_ok=split == "train",
            data_dir=entry.data_dir,
            data_files=entry.data_files,
            exact_split=True,
        )
        with _naming(title):
            try:
                return reader.read(entry.path, title)
            except NoSuchSplit as error:
                raise UserError(f"There is no {split!r} split. Check its `{split_key}`.") from error

    def _limits_by_head(self) -> dict[str, int]:
        heads = {title: entry.head for title, entry in self._entries.items() if entry.head is not None}
        return {title: int(head * self._count(title)) for title, head in heads.items()}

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


def _all_rows(parts: list[TokenizedDataset]) -> TokenizedDataset:
    if not parts:
        raise UserError("The mixture has no rows, as each source's share of its rows rounds down to 0. Raise one.")
    return joined(parts)


def _check_split(train: Sequence[int], held_out: Sequence[int], all_stats: list[DatasetStats]) -> None:
    if not train or not held_out:
        side = "evaluate" if train else "train"
        raise UserError(f"No rows are left to {side} on. Change --test_split_size, or keep more of the rows.")
    prompts = array("q", chain.from_iterable(stats.prompt_hashes for stats in all_stats))
    trained = {prompts[index] for index in train}
    seen = sum(prompts[index] in trained for index in held_out)
    if seen:
        log.warning(
            "%d of the %d held-out rows have a prompt that is trained on too. --eval_fraction keeps the two apart.",
            *(seen, len(held_out)),
        )


def _repeated(indices: range, weight: float, stream: random.Random) -> list[int]:
    """All `indices` once for each whole unit of `weight`, and a random sample of them for the rest. At least one."""
    repeats, rest = divmod(max(1, round(weight * len(indices))), len(indices))
    return [*indices] * repeats + sorted(stream.sample(indices, rest))


def _select_columns(raw_rows: RawRows, columns: list[str]) -> RawRows:
    """A row may lack one of the `columns`, as a line of JSON can. A column that all rows lack is a mistake."""
    seen: dict[str, None] = {}
    matched: set[str] = set()
    for row in raw_rows:
        if isinstance(row, RawRow):
            seen |= dict.fromkeys(row.columns)
            spellings = {name.strip().lower(): name for name in row.columns}
            found = {name: name if name in row.columns else spellings.get(name.lower()) for name in columns}
            kept = {name: row.columns[spelled] for name, spelled in found.items() if spelled is not None}
            matched.update(kept)
            yield row._replace(columns=kept) if kept else BadRow(row.where, "has none of the `columns`.")
        else:
            yield row
    missing = [name for name in columns if name not in matched]
    if seen and missing:
        raise UserError(f"There is no column {missing[0]!r} among: {', '.join(islice(seen, 50))}. Check `columns`.")
