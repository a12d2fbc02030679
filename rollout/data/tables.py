"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays the text that it is."""

from __future__ import annotations

import csv
import logging
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from rollout.data import records
from rollout.data.records import BadRow, Record
from rollout.data.text import BAD_BYTES, UNDECODED, lines
from sharding import UserError

log = logging.getLogger("policy_zoo")

_SAMPLE_LINES = 200


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(sample: list[str], delimiters: str, known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the header's index. It is the first row that has a known name, and if possible others."""

    def choices() -> Iterator[tuple[tuple[int, ...], str, int]]:
        for delimiter in delimiters:
            rows = list(csv.reader(sample, delimiter=delimiter))
            for index, cells in enumerate(rows[:20]):
                if _filled(cells):
                    is_known = any(cell.strip().lower() in known for cell in cells)
                    too_long = sum(len(row) > len(cells) for row in rows[index:])
                    yield (is_known, is_known and _filled(cells) > 1, -index, len(cells), -too_long), delimiter, index

    return max(choices(), key=lambda choice: choice[0], default=((), ",", 0))[1:]


def read_table(file: IO[str], path: Path, known: Collection[str]) -> Iterator[Record | BadRow]:
    """`known` are names, in lower case, by which to tell the header from titles above it."""
    csv.field_size_limit(records.MAX_CHARACTERS)
    text = lines(file, path)
    sample = list(islice(text, _SAMPLE_LINES))
    delimiter, start = _find_header(sample, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|", known)
    later = [cell for row in islice(csv.reader(sample, delimiter=delimiter), start, None) for cell in row[1:]]
    spaced = bool(later) and all(cell.startswith(" ") for cell in later)  # as typed: a, b, c
    reader = csv.reader(chain(sample, text), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = 1
    try:
        if titles := sum(map(bool, map(_filled, islice(reader, start)))):
            log.info("%s: passing over %d title row(s) above the header.", path, titles)
        first = next(reader, [])
        header = [name.strip() for name in first]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{path} has two columns called {repeated[0]!r}. Rename one.")
        line = reader.line_num + 1
        for cells in reader:
            if _filled(cells) and cells != first:  # files that were joined repeat it
                yield _row(f"{path}, line {line}", header, cells, delimiter)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Cannot read {path} from line {line} on: {error}. A cell that starts with a quote must end with one, "
            "and have its own quotes doubled."
        ) from error


def _row(where: str, header: list[str], cells: list[str], delimiter: str) -> Record | BadRow:
    named = max(index + 1 for index, name in enumerate(header) if name)
    if len(cells) < named or _filled(cells[named:]):
        return BadRow(
            where, f"has {len(cells)} cells under {named} names; a cell that holds {delimiter!r} needs quotes."
        )
    if any(map(UNDECODED.search, cells)):
        return BadRow(where, BAD_BYTES)
    pairs = enumerate(zip(header, cells, strict=False), 1)
    return Record(where, {name or f"column_{number}": cell for number, (name, cell) in pairs if name or cell.strip()})
