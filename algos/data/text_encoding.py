"""Opening a data file as text, in the encoding that the user names or that chardet detects."""

from __future__ import annotations

import codecs
import gzip
import io
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet

from algos.data import raw_rows
from sharding import UserError

log = logging.getLogger("policy_zoo")

# A byte that is not valid in the file's encoding is decoded to one of these surrogates, so that only its row is bad.
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
BAD_BYTES_MESSAGE = "has bytes that are not text in the file's encoding; --dataset_encoding names another."

DETECTION_BYTES = 64 << 20  # how much of a file's start chardet sees. It holds all of that in memory.

# These are proved by the bytes: by a byte order mark, or by being valid UTF-8.
_CERTAIN_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# These are guesses, and get a warning. cp1252 is what Excel saves as plain CSV in Western locales.
_GUESSED_ENCODINGS = ("cp1252", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Open the file at `path`, which may be gzipped, in `encoding` or else the detected one. Line endings become LF."""
    encoding = encoding or _detect_encoding(path)
    try:
        "".encode(encoding)  # unlike `codecs.lookup`, this refuses codecs that are not for text, such as base64
    except LookupError as error:
        raise UserError(f"There is no text encoding {encoding!r}. Check --dataset_encoding.") from error
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # which drops a byte order mark if there is one
    return io.TextIOWrapper(_open_binary(path), encoding, errors="surrogateescape")


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    """The lines of an open `file`. One that is too long for a row raises an error that names `path`."""
    read_line = partial(file.readline, raw_rows.MAX_CHARACTERS + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > raw_rows.MAX_CHARACTERS:
            raise raw_rows.too_large(f"{path}, line {number}")
        yield line.lstrip("\ufeff")  # concatenated files have byte order marks in the middle


def _open_binary(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _detect_encoding(path: Path) -> str:
    with _open_binary(path) as file:
        start = file.read(DETECTION_BYTES)
    # One damaged byte in UTF-8 text should cost its row. Read as cp1252, every accent in the file would be garbled.
    has_utf8_text = not start.decode("utf-8", errors="ignore").isascii()
    detected = chardet.detect(
        start,
        max_bytes=DETECTION_BYTES,
        include_encodings=_CERTAIN_ENCODINGS + _GUESSED_ENCODINGS,
        exclude_encodings=["cp1252"] if has_utf8_text else None,
        no_match_encoding="utf-8",
        compat_names=False,  # Python's names for the codecs
    )["encoding"]
    # An ASCII start says nothing about the rest. None means that chardet takes the control characters for binary data.
    encoding = "utf-8" if detected is None or detected == "ascii" else detected
    if encoding in _GUESSED_ENCODINGS:
        log.warning("%s is not UTF-8, so it is read as %s. If that is wrong, give --dataset_encoding.", path, encoding)
    return encoding
