"""Reading rows from JSON Lines, or from a JSON array, without holding the full file in memory."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from algos.data import raw_rows
from algos.data.raw_rows import RawRow, to_raw_row, too_deep, too_large
from algos.data.text_encoding import BAD_BYTES_MESSAGE, UNDECODED_BYTE, read_lines
from rollout import BadRow
from sharding import UserError

_CHUNK = 1 << 16  # characters in one read
_MAX_TOKEN_CHARACTERS = 16  # a syntax error this near the buffer's end may be a cut token, such as `fal` or `\u00`
_WHITESPACE = re.compile(r"\s*")
_MULTILINE_START = re.compile(r"\[|\{[ \t]*\n")  # an array, or a pretty-printed object


class _RowDecoder(json.JSONDecoder):
    """Notices a key that an object has twice, of which `json` would silently keep the last value."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=self._to_dict)
        self._repeated_key: str | None = None

    def _to_dict(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            [(self._repeated_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        return result

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        self._repeated_key = None
        return super().raw_decode(s, idx)

    def to_row(self, where: str, value: Any) -> RawRow | BadRow:
        """The `value` that was decoded last, as a row."""
        if self._repeated_key is not None:
            return BadRow(where, f"has the key {self._repeated_key!r} twice in one object.")
        return to_raw_row(where, value)


def read_json(file: IO[str], path: Path) -> Iterator[RawRow | BadRow]:
    """The rows of an open JSON `file`, one at a time. Its content decides the format, and `path` is for messages."""
    start = file.read(_CHUNK).lstrip()
    file.seek(0)
    if _MULTILINE_START.match(start):
        return _MultilineReader(file, path).rows()
    return _read_json_lines(file, path)


def _read_json_lines(file: IO[str], path: Path) -> Iterator[RawRow | BadRow]:
    decoder = _RowDecoder()
    for number, line in enumerate(read_lines(file, path), 1):
        text = line.strip()
        if text:
            yield _parse_line(f"{path}, line {number}", text, decoder)


def _parse_line(where: str, text: str, decoder: _RowDecoder) -> RawRow | BadRow:
    if UNDECODED_BYTE.search(text):
        return BadRow(where, BAD_BYTES_MESSAGE)
    try:
        return decoder.to_row(where, decoder.decode(text))
    except RecursionError:
        return too_deep(where)
    except ValueError as error:
        return BadRow(where, f"is not valid JSON: {getattr(error, 'msg', error)}.")


class _MultilineReader:
    """Reads objects that may span lines, either in an array or one after another.

    A syntax error stops the read instead of making one bad row, because the start of the next row cannot be found.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._decoder = _RowDecoder()
        self._buffer = ""
        self._position = 0  # of the next character to parse, in the buffer
        self._line = 1  # of that character, in the file

    def rows(self) -> Iterator[RawRow | BadRow]:
        """The file's rows, one at a time."""
        if self._accept("["):
            yield from self._array_rows()
            if self._peek():
                raise self._syntax_error(self._line, "More follows the array, but a row must be an object")
        else:
            while self._peek():
                yield self._parse_row(f"{self._path}, line {self._line}")

    def _array_rows(self) -> Iterator[RawRow | BadRow]:
        """The rows from after the opening bracket up to the closing one, which is consumed too."""
        for number in count(1):
            if self._accept("]"):
                return
            if number > 1:
                if not self._accept(","):
                    raise self._syntax_error(self._line, "Expecting ',' or ']'")
                if self._accept("]"):  # a trailing comma is allowed
                    return
            self._skip_whitespace()
            yield self._parse_row(f"{self._path}, line {self._line} (row {number})")

    def _parse_row(self, where: str) -> RawRow | BadRow:
        value, end = self._decode_value(where)
        if end - self._position > raw_rows.MAX_CHARACTERS:
            raise too_large(where)
        has_bad_bytes = UNDECODED_BYTE.search(self._buffer, self._position, end)
        self._advance_to(end)
        return BadRow(where, BAD_BYTES_MESSAGE) if has_bad_bytes else self._decoder.to_row(where, value)

    def _decode_value(self, where: str) -> tuple[Any, int]:
        """The next JSON value and its end in the buffer, which is extended until it holds all of the value."""
        while True:
            try:
                return self._decoder.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise UserError(f"{too_deep(where)} Remove it.") from None
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._position > raw_rows.MAX_CHARACTERS:
                    raise too_large(where) from None
                error_line = self._line + self._buffer.count("\n", self._position, error.pos)
                is_near_the_end = error.pos > len(self._buffer) - _MAX_TOKEN_CHARACTERS
                may_be_cut = is_near_the_end or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    raise self._syntax_error(error_line, error.msg) from None

    def _read_more(self) -> bool:
        """Drop what has been parsed, and extend the buffer. False at the end of the file."""
        unparsed = self._buffer[self._position :]
        more = self._file.read(max(_CHUNK, len(unparsed)))  # doubling, so that a long row is parsed only a few times
        self._buffer = unparsed + more
        self._position = 0
        return bool(more)

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _skip_whitespace(self) -> None:
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._position)
            assert whitespace is not None  # it matches the empty string too
            self._advance_to(whitespace.end())
            if self._position < len(self._buffer) or not self._read_more():
                return

    def _peek(self) -> str:
        """The next character after any whitespace, or an empty string at the end of the file."""
        self._skip_whitespace()
        return self._buffer[self._position : self._position + 1]

    def _accept(self, character: str) -> bool:
        """Consume `character` if it comes next, and say whether it did."""
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _syntax_error(self, line: int, cause: str) -> UserError:
        return UserError(f"{self._path}, line {line} is not valid JSON: {cause}. Fix it.")
