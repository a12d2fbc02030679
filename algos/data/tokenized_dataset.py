"""Tokenized rows in a memory-mapped temporary file, so that a data set takes no more memory than its index."""

from __future__ import annotations

import copy
import mmap
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from rollout import Group
from sharding import UserError


class TokenizedDataset(Sequence[Group]):
    """A read-only sequence of `groups`, one for each row, which are pickled to a temporary file as they arrive.

    Each read unpickles a fresh copy, which the caller may change. Unpickling is safe here: the file has no name, so
    only this process has written to it.
    """

    def __init__(self, groups: Iterable[Group]) -> None:
        self._offsets = array("q", [0])  # stored row i is the bytes from offset i up to offset i + 1
        self._bytes: mmap.mmap | bytes = b""
        try:
            with tempfile.TemporaryFile() as file:
                for group in groups:
                    size = file.write(_pickled(group))
                    self._offsets.append(self._offsets[-1] + size)
                file.flush()
                if self._offsets[-1]:  # an empty file cannot be mapped
                    self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise UserError(
                f"Cannot keep the encoded rows in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room."
            ) from error
        self._selected: Sequence[int] = range(len(self._offsets) - 1)  # the stored rows that this view has

    def __len__(self) -> int:
        return len(self._selected)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            indices = range(len(self))[index]
            return list(self.select(indices))
        stored_row = self._selected[index]
        start = self._offsets[stored_row]
        end = self._offsets[stored_row + 1]
        return pickle.loads(self._bytes[start:end])

    def select(self, indices: Iterable[int]) -> TokenizedDataset:
        """A view of the rows at `indices`, in that order. It shares this data set's file."""
        view = copy.copy(self)
        view._selected = array("q", (self._selected[index] for index in indices))
        return view

    def close(self) -> None:
        """Delete the file. Neither this data set nor a view of it can be read afterwards."""
        if isinstance(self._bytes, mmap.mmap):
            self._bytes.close()


def joined(parts: list[TokenizedDataset]) -> TokenizedDataset:
    """One data set with the rows of all `parts`, which must not be read afterwards."""
    if len(parts) == 1:
        return parts[0]
    rows = TokenizedDataset(chain.from_iterable(parts))
    for part in parts:
        part.close()
    return rows


def _pickled(group: Group) -> bytes:
    try:
        return pickle.dumps(group)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(f"{group.where} holds an object that cannot be pickled: {error}. Give plain values.") from error
