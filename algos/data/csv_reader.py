"""Reading rows from CSV and TSV files, as spreadsheets save them. Every cell stays a string."""

from __future__ import annotations

import csv
import logging
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

from algos.data import raw_rows
from algos.data.raw_rows import RawRow
from algos.data.text_encoding import BAD_BYTES_MESSAGE, UNDECODED_BYTE, read_lines
from rollout import BadRow
from sharding import UserError

log = logging.getLogger("policy_zoo")

_SAMPLE_LINES = 200  # from which the delimiter and the header are found
_HEADER_SEARCH_ROWS = 20  # the header is one of the first so many
# In order of preference, for a file that several fit equally well.
_CSV_DELIMITERS = ",;\t|"
_TSV_DELIMITERS = "\t,;|"


class _HeaderFit(NamedTuple):
    """How well a row, split by some delimiter, serves as the header. Greater is better, and earlier fields decide."""

    has_known_name: bool
    has_known_name_and_others: bool
    earliness: int  # minus the row's index
    cell_count: int
    agreement: int  # minus the number of later rows that have more cells


def read_table(file: IO[str], path: Path, known_columns: Collection[str]) -> Iterator[RawRow | BadRow]:
    """The rows of a CSV or TSV file, one at a time.

    Args:
        file: The open file.
        path: Its path, for messages and to tell which delimiter is the most likely.
        known_columns: Column names in lower case, by which the header is told from any title rows above it.
    """
    csv.field_size_limit(raw_rows.MAX_CHARACTERS)
    lines = read_lines(file, path)
    sample = list(islice(lines, _SAMPLE_LINES))
    delimiters = _TSV_DELIMITERS if ".tsv" in path.name.lower() else _CSV_DELIMITERS
    delimiter, header_index = _find_header(sample, delimiters, known_columns)
    is_spaced = _has_space_after_delimiters(sample, delimiter, header_index)
    reader = csv.reader(chain(sample, lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)

    line = 1  # on which the next row starts. A quoted cell can span several.
    try:
        title_rows = [cells for cells in islice(reader, header_index) if _count_filled(cells)]
        if title_rows:
            log.info("%s: skipping %d title row(s) above the header.", path, len(title_rows))
        header_cells = next(reader, [])
        names = _column_names(header_cells, path)
        line = reader.line_num + 1
        for cells in reader:
            if _count_filled(cells) and cells != header_cells:  # concatenated files repeat the header
                yield _to_row(f"{path}, line {line}", names, cells, delimiter)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Cannot read {path} from line {line} on: {error}. A cell that starts with a quote must end with one, "
            "and have its own quotes doubled."
        ) from error


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(sample: list[str], delimiters: str, known_columns: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the index of the header among the rows: the pair with the best `_HeaderFit`."""
    fits: dict[tuple[str, int], _HeaderFit] = {}
    for delimiter in delimiters:
        rows = list(csv.reader(sample, delimiter=delimiter))
        for index, cells in enumerate(rows[:_HEADER_SEARCH_ROWS]):
            if not _count_filled(cells):
                continue
            has_known_name = any(cell.strip().lower() in known_columns for cell in cells)
            longer_rows = sum(len(row) > len(cells) for row in rows[index:])
            fits[delimiter, index] = _HeaderFit(
                has_known_name=has_known_name,
                has_known_name_and_others=has_known_name and _count_filled(cells) > 1,
                earliness=-index,
                cell_count=len(cells),
                agreement=-longer_rows,
            )
    return max(fits, key=lambda candidate: fits[candidate], default=(",", 0))


def _has_space_after_delimiters(sample: list[str], delimiter: str, header_index: int) -> bool:
    """Whether the table is typed as `a, b, c` throughout, so that those spaces belong to no value."""
    rows = islice(csv.reader(sample, delimiter=delimiter), header_index, None)
    later_cells = [cell for row in rows for cell in row[1:]]
    return bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def _column_names(header_cells: list[str], path: Path) -> list[str]:
    """The name of each column, which is empty for a column that has none."""
    names = [cell.strip() for cell in header_cells]
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f"{path} has two columns called {name!r}. Rename one.")
    return names


def _to_row(where: str, names: list[str], cells: list[str], delimiter: str) -> RawRow | BadRow:
    width = max(number for number, name in enumerate(names, 1) if name)  # spreadsheets add empty cells after it
    if len(cells) < width or _count_filled(cells[width:]):
        return BadRow(
            where, f"has {len(cells)} cells under {width} names; a cell that holds {delimiter!r} needs quotes."
        )
    if any(map(UNDECODED_BYTE.search, cells)):
        return BadRow(where, BAD_BYTES_MESSAGE)
    columns = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name:
            columns[name] = cell
        elif cell.strip():
            columns[f"column_{number}"] = cell
    return RawRow(where, columns)
