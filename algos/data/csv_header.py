"""Finding a table's delimiter, and its header below any title rows."""

from __future__ import annotations

import logging
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from algos.data.csv_records import Record, read_records, width_of
from sharding import UserError

log = logging.getLogger("policy_zoo")

_HEADER_SEARCH_ROWS = 20  # the header is one of the first so many
# In order of preference, for a file that several fit equally well.
_CSV_DELIMITERS = ",;\t|"
_TSV_DELIMITERS = "\t,;|"


class _HeaderFit(NamedTuple):
    """How well a row, split by some delimiter, serves as the header. Greater is better, and earlier fields decide."""

    has_known_name: bool
    has_known_name_and_others: bool
    earliness: int  # minus the number of the row's line
    cell_count: int
    agreement: int  # minus the number of later rows that have more cells


def find_header(sample: list[str], path: Path, known_columns: Collection[str]) -> tuple[str, list[Record]]:
    """The delimiter, and the sample's rows from the header on, without blank ones. An empty file has none.

    Args:
        sample: The file's first lines.
        path: Its path, for messages and to tell which delimiter is the most likely.
        known_columns: Column names in lower case, by which the header is told from any title rows above it.
    """
    tables: dict[str, list[Record]] = {}
    fits: dict[tuple[str, int], _HeaderFit] = {}
    for delimiter in _TSV_DELIMITERS if ".tsv" in path.name.lower() else _CSV_DELIMITERS:
        rows = [row for row in read_records(sample, path, delimiter, strict=False) if width_of(row.cells)]
        tables[delimiter] = rows
        for index, row in enumerate(rows[:_HEADER_SEARCH_ROWS]):
            below = rows[index + 1 :]
            has_known_name = _count_known(row, known_columns) > 0
            if index == 0 or (has_known_name and _heads(row, below)):
                fits[delimiter, index] = _HeaderFit(
                    has_known_name=has_known_name,
                    has_known_name_and_others=has_known_name and row.filled > 1,
                    earliness=-row.line,
                    cell_count=len(row.cells),
                    agreement=-sum(len(other.cells) > len(row.cells) for other in below),
                )
    delimiter, index = max(fits, key=lambda candidate: fits[candidate], default=(",", 0))
    rows = tables[delimiter]
    if index > 0:
        _require_titles(rows[:index], rows[index], path, known_columns)
    return delimiter, rows[index:]


def _count_known(row: Record, known_columns: Collection[str]) -> int:
    return sum(cell.strip().lower() in known_columns for cell in row.cells)


def _heads(header: Record, below: list[Record]) -> bool:
    """Whether most rows `below` have a cell under each name. If not, a wrong delimiter has cut a name out of a text."""
    width = width_of(header.cells)
    return 2 * sum(len(row.cells) >= width for row in below) > len(below)


def _require_titles(above: list[Record], header: Record, path: Path, known_columns: Collection[str]) -> None:
    """Refuse to skip the rows `above` if they may be the table's start, and `header` a row with a cell `question`."""
    width = width_of(header.cells)
    table_like = [row for row in above if width_of(row.cells) >= width and 2 * row.filled > width]
    if not table_like:
        log.info("%s: skipping %d title row(s) above the header.", path, len(above))
        return

    other_line = table_like[0].line
    follows_a_blank_row = above[-1].line + len(above[-1].lines) < header.line
    has_several_names = _count_known(header, known_columns) >= min(2, width)
    if not (has_several_names and (len(table_like) == 1 or follows_a_blank_row)):
        raise UserError(
            f"Cannot tell whether the header of {path} is line {other_line} or line {header.line}. For line "
            f"{other_line}, name its prompt's column with --prompt_column. For line {header.line}, delete those above."
        )
    log.warning(
        "%s: taking line %d for the header, and skipping %d row(s) above it. If line %d is the header, name its "
        "prompt's column with --prompt_column.",
        *(path, header.line, len(above), other_line),
    )
