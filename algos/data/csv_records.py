"""Splitting a table's lines into cells, when its quotes may have been typed by hand.

The `csv` module does the splitting. Before it sees a line, the quotes that have only one sensible reading are rewritten
in its strict form. A file that a CSV writer saved passes unchanged.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from algos.data import raw_rows
from sharding import UserError

QUOTE_RULE = "To keep a quote as text, put its cell in quotes and double the quotes inside."


class Record(NamedTuple):
    """One row of a table.

    Attributes:
        line: The number of its first line.
        lines: Its lines as they are in the file. A quoted cell can span several.
        cells: Its values.
    """

    line: int
    lines: list[str]
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


def width_of(cells: list[str]) -> int:
    """The number of `cells` up to the last that is not blank. Spreadsheets add blank ones after it."""
    return next((number for number in range(len(cells), 0, -1) if cells[number - 1].strip()), 0)


def read_records(
    lines: Iterable[str], path: Path, delimiter: str, *, is_spaced: bool = False, strict: bool = True
) -> Iterator[Record]:
    """The rows in `lines`, blank ones included.

    Args:
        lines: The file's lines, from its first.
        path: The file, for messages.
        delimiter: The character between cells.
        is_spaced: Whether the spaces after a delimiter belong to no value.
        strict: Whether to refuse a quote that is never closed, or that closes in the middle of a cell.
    """
    quotes = _QuoteRewriter(delimiter, is_spaced)
    first_line = 1
    record_lines: list[str] = []

    def rewritten_lines() -> Iterator[str]:
        characters = 0
        for line in lines:
            is_inside_quotes = bool(record_lines)  # or `csv` would have ended the record with the last line
            characters = len(line) + (characters if is_inside_quotes else 0)
            if characters > raw_rows.MAX_CHARACTERS:
                raise raw_rows.too_large(f"{path}, line {first_line}, with the lines that its quotes take in,")
            record_lines.append(line)
            yield quotes.rewrite(line, is_inside_quotes) if '"' in line else line

    csv.field_size_limit(raw_rows.MAX_CHARACTERS)
    try:
        for cells in csv.reader(rewritten_lines(), delimiter=delimiter, strict=strict, skipinitialspace=is_spaced):
            yield Record(first_line, record_lines, cells)
            first_line += len(record_lines)
            record_lines = []
    except csv.Error as error:
        raise UserError(
            f"Cannot read {path} from line {first_line} on: a cell starts with a quote, and does not end at the next "
            f"one ({error}). {QUOTE_RULE}"
        ) from error


class _QuoteRewriter:
    """Drops the padding around a quoted cell, and quotes a cell that only starts with a quoted phrase."""

    def __init__(self, delimiter: str, is_spaced: bool) -> None:
        self._is_spaced = is_spaced
        between = re.escape(delimiter)
        padding = rf"[^\S\n{between}]*+"
        opened = r'"(?:[^"]++|"")*+'
        quoted = rf'{opened}"(?={padding}(?:{between}|$))|{opened}\Z'  # the second goes on in the next line
        # A quote after a space or a backslash closes no phrase. It is an inner quote that was not doubled.
        phrase_and_more = rf'"[^"]++(?<![\s\\])"(?!")[^{between}\n]*'
        cell_start = rf"(?<![^{between}])"
        forms = rf'(?P<quoted>{quoted}){padding}|(?P<phrase>{phrase_and_more})|".*'  # the last is left as it is
        self._cell = re.compile(f"{cell_start}{padding}(?:{forms})")
        strict_cell = rf'(?:{opened}(?:"|\Z)|[^"{between}]*+)'
        self._strict_line = re.compile(rf"{strict_cell}(?:{between}{strict_cell})*+\n?")

    def rewrite(self, line: str, is_inside_quotes: bool) -> str:
        """`line` in the strict form. `is_inside_quotes` says that it continues a quoted cell."""
        text = f'"{line}' if is_inside_quotes else line
        if self._strict_line.fullmatch(text):  # as nearly all are, and this is the quicker search
            return line
        if not is_inside_quotes:
            return self._cell.sub(self._rewrite_cell, line)
        rest_of_cell = self._cell.match(text)
        if rest_of_cell is None or rest_of_cell["quoted"] is None:
            return line  # for `csv` to refuse
        return self._cell.sub(self._rewrite_cell, text)[1:]

    def _rewrite_cell(self, cell: re.Match[str]) -> str:
        if cell["quoted"] is not None:
            return cell["quoted"]
        if cell["phrase"] is None:
            return cell[0]
        text = cell[0].lstrip(" ") if self._is_spaced else cell[0]
        return '"' + text.replace('"', '""') + '"'
