"""A text file's lines, whatever it was saved as."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rollout.data import records
from sharding import UserError

log = logging.getLogger("policy_zoo")

UNDECODED = re.compile("[\udc80-\udcff]")  # what stands for a byte that the encoding does not have
BAD_BYTES = "has bytes that are not text in the file's encoding; --dataset_encoding names another."


def _bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _encoding(path: Path) -> str:
    """Excel's plain CSV is cp1252, which has no mark. It is known by never being UTF-8 beyond ASCII."""
    with _bytes(path) as file:
        if (marked := json.detect_encoding(file.read(4))) != "utf-8":
            return marked
        file.seek(0)
        undecoded = False
        for text in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), "utf-8", "surrogateescape"):
            if "\0" in text:
                break
            if not text.isascii():
                if not UNDECODED.sub("", text).isascii():
                    return "utf-8"
                undecoded = True
    if undecoded:
        log.warning("%s is not UTF-8, so it is read as cp1252. If that is wrong, give --dataset_encoding.", path)
    return "cp1252" if undecoded else "utf-8"


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Every line ending becomes LF."""
    try:
        encoding = encoding or _encoding(path)
        "".encode(encoding)
    except LookupError as error:
        raise UserError(f"There is no text encoding {encoding!r}. Check --dataset_encoding.") from error
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    return io.TextIOWrapper(_bytes(path), "utf-8-sig" if is_utf8 else encoding, "surrogateescape")


def lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(records.MAX_CHARACTERS + 1), ""), 1):
        if len(line) > records.MAX_CHARACTERS:
            raise records.too_large(f"{path}, line {number}")
        yield line.lstrip("\ufeff")  # files that were joined have one in the middle
