"""Rows from JSON: one on each line, or an array of them. Neither is ever in memory whole."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from rollout.data import records
from rollout.data.records import BadRow, Record, record, too_deep, too_large
from rollout.data.text import BAD_BYTES, UNDECODED, lines
from sharding import UserError

_CHUNK = 1 << 16
_SPACE = re.compile(r"\s*")


def read_json(file: IO[str], path: Path) -> Iterator[Record | BadRow]:
    start = file.read(_CHUNK).lstrip()
    file.seek(0)
    return _Values(file, path).rows() if re.match(r"\[|\{[ \t]*\n", start) else _by_line(file, path)


def _by_line(file: IO[str], path: Path) -> Iterator[Record | BadRow]:
    for number, line in enumerate(lines(file, path), 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                yield BadRow(where, BAD_BYTES) if UNDECODED.search(line) else record(where, json.loads(line.strip()))
            except RecursionError:
                yield too_deep(where)
            except ValueError as error:
                yield BadRow(where, f"is not valid JSON: {getattr(error, 'msg', error)}.")


class _Values:
    """Objects that may span lines, in an array or one after another. After a fault there is no telling the next."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.place, self.line = "", 0, 1

    def rows(self) -> Iterator[Record | BadRow]:
        in_array = self._take("[")
        for number in count(1):
            if self._take("]") if in_array else not self._peek():
                break
            if in_array and number > 1 and not self._take(","):
                raise self._invalid(self.line, "Expecting ',' or ']'")
            if in_array and self._take("]"):
                break
            self._peek()
            yield self._row(f"{self.path}, line {self.line}" + f" (row {number})" * in_array)
        if self._peek():
            raise self._invalid(self.line, "More follows the array, but a row must be an object")

    def _row(self, where: str) -> Record | BadRow:
        while True:
            try:
                value: Any
                value, end = json.JSONDecoder().raw_decode(self.text, self.place)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                line = self.line + self.text.count("\n", self.place, error.pos)
                if len(self.text) - self.place > records.MAX_CHARACTERS:
                    raise too_large(where) from None
                if not (is_cut and self._read_more()):
                    raise self._invalid(line, error.msg) from None
            except RecursionError:
                raise UserError(f"{too_deep(where)} Remove it.") from None
            else:
                if end - self.place > records.MAX_CHARACTERS:
                    raise too_large(where)
                row = BadRow(where, BAD_BYTES) if UNDECODED.search(self.text, self.place, end) else record(where, value)
                self._advance(end)
                return row

    def _read_more(self) -> bool:
        more = self.file.read(max(_CHUNK, len(self.text) - self.place))
        self.text, self.place = self.text[self.place :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line, self.place = self.line + self.text.count("\n", self.place, end), end

    def _peek(self) -> str:
        """The next character after any space."""
        while True:
            self._advance(next(_SPACE.finditer(self.text, self.place)).end())
            if self.place < len(self.text) or not self._read_more():
                return self.text[self.place : self.place + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self.place += found
        return found

    def _invalid(self, line: int, cause: str) -> UserError:
        return UserError(f"{self.path}, line {line} is not valid JSON: {cause}. Mend it.")
