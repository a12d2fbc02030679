"""Reading rows from CSV and TSV files, as spreadsheets save them. Every cell stays a string."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from algos.data.csv_header import find_header
from algos.data.csv_records import QUOTE_RULE, Record, read_records, width_of
from algos.data.raw_rows import RawRow
from algos.data.text_encoding import BAD_BYTES_MESSAGE, UNDECODED_BYTE, read_lines
from rollout import BadRow
from sharding import UserError

log = logging.getLogger("policy_zoo")

# The delimiter, the header and the way of quoting are found from the file's start, up to the first of these.
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 4 << 20

_QUOTED_TEXT = re.compile(r'"[^"]*"')
_TOTAL_LABEL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


def read_table(file: IO[str], path: Path, known_columns: Collection[str]) -> Iterator[RawRow | BadRow]:
    """The rows of a CSV or TSV file, one at a time.

    Args:
        file: The open file.
        path: Its path, for messages and to tell which delimiter is the most likely.
        known_columns: Column names in lower case, by which the header is told from any title rows above it.
    """
    lines = read_lines(file, path)
    sample = _take_sample(lines)
    delimiter, first_records = find_header(sample, path, known_columns)
    if not first_records:
        if any(line.strip() for line in lines):
            raise UserError(f"{path} has no header in its first {len(sample)} lines. Delete the blank ones.")
        return

    is_spaced = _has_space_after_delimiters(first_records, delimiter)
    records = read_records(chain(sample, lines), path, delimiter, is_spaced=is_spaced)
    header = next(record for record in records if record.line >= first_records[0].line)
    table = _Table(path, delimiter, header, first_records[1:])
    repeated_headers = 0  # as in files that were concatenated
    last_row = header
    for record in records:
        if record.cells == header.cells:
            repeated_headers += 1
        elif width_of(record.cells):
            last_row = record
            yield table.to_row(record)
    if last_row is not header and _TOTAL_LABEL.fullmatch(last_row.cells[0]):
        log.warning(
            "%s, line %d looks like a total, and is read as a row. If it is one, delete it.", path, last_row.line
        )
    if repeated_headers:
        log.info("%s: skipped %d row(s) that repeat the header.", path, repeated_headers)


def _take_sample(lines: Iterator[str]) -> list[str]:
    sample = []
    characters = 0
    for line in lines:
        sample.append(line)
        characters += len(line)
        if len(sample) == _SAMPLE_LINES or characters > _SAMPLE_CHARACTERS:
            break
    return sample


def _has_space_after_delimiters(records: list[Record], delimiter: str) -> bool:
    """Whether the table is typed as `a, b, c` throughout, so that those spaces belong to no value."""
    unquoted = (_QUOTED_TEXT.sub("quoted", "".join(record.lines)) for record in records)
    later_cells = [cell for text in unquoted for cell in text.rstrip("\n").split(delimiter)[1:] if cell]
    return bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def _describe_span(record: Record) -> str:
    last_line = record.line + len(record.lines) - 1
    return f"has a quote that closes on line {last_line}, but those lines look like separate rows."


class _Table:
    """Puts the cells of a record under the header's names.

    Args:
        path: The file, for messages.
        delimiter: The character between cells.
        header: The record with the names.
        first_records: The first ones below it.
    """

    def __init__(self, path: Path, delimiter: str, header: Record, first_records: list[Record]) -> None:
        self._path = path
        self._delimiter = delimiter
        self._names = [cell.strip() for cell in header.cells]  # empty for a column that has none
        self._width = width_of(self._names)
        for name, count in Counter(self._names).items():
            if name and count > 1:
                raise UserError(f"{path} has two columns called {name!r}. Rename one.")

        self._relies_on_quotes = any(map(self._needs_its_quotes, first_records))
        self._has_warned = False

    def to_row(self, record: Record) -> RawRow | BadRow:
        """The row in `record`, or what is wrong with it."""
        where = f"{self._path}, line {record.line}"
        if self._may_be_several_rows(record) and not self._accept_as_one_row(record, where):
            advice = f"{QUOTE_RULE} If they are one row, give the data as JSON Lines."
            return BadRow(where, f"{_describe_span(record)} {advice}")
        if not self._fits(record.cells):
            advice = f"a cell that holds {self._delimiter!r} needs quotes."
            if any('"' in line for line in record.lines):
                advice += f" {QUOTE_RULE}"
            return BadRow(where, f"has {len(record.cells)} cells under {self._width} names; {advice}")
        if any(map(UNDECODED_BYTE.search, record.cells)):
            return BadRow(where, BAD_BYTES_MESSAGE)

        columns = {}
        for number, (name, cell) in enumerate(zip(self._names, record.cells, strict=False), 1):
            if name:
                columns[name] = cell
            elif cell.strip():
                columns[f"column_{number}"] = cell
        return RawRow(where, columns)

    def _fits(self, cells: list[str]) -> bool:
        return width_of(cells) <= self._width <= len(cells)

    def _may_be_several_rows(self, record: Record) -> bool:
        """Whether the record spans lines, and its first and last would be full rows if their quotes were text."""
        if len(record.lines) == 1 or self._width == 1:
            return False
        return all(self._fits(line.split(self._delimiter)) for line in (record.lines[-1], record.lines[0]))

    def _accept_as_one_row(self, record: Record, where: str) -> bool:
        """There are two signs that the quotes are meant to span lines. With only one of them, this warns."""
        is_prose = self._delimiter in ",;" and any(f"{self._delimiter} " in cell for cell in record.cells)
        if not (self._fits(record.cells) and (is_prose or self._relies_on_quotes)):
            return False
        if not (is_prose and self._relies_on_quotes) and not self._has_warned:
            log.warning("%s %s They are read as one. %s", where, _describe_span(record), QUOTE_RULE)
            self._has_warned = True
        return True

    def _needs_its_quotes(self, record: Record) -> bool:
        """Whether the record is a full row only if its quotes enclose cells."""
        fits_without = len(record.lines) == 1 and self._fits(record.lines[0].split(self._delimiter))
        return self._fits(record.cells) and not fits_without and not self._may_be_several_rows(record)
