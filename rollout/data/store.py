"""Encoded rows in a memory-mapped temporary file, so that a data set takes no more memory than its index."""

from __future__ import annotations

import copy
import mmap
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from rollout.groups import Group
from sharding import UserError


class Store(Sequence[Group]):
    """Each read gives a fresh copy. The file has no name, so only this process has written what it unpickles."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self._ends = array("q", [0])
        try:
            with tempfile.TemporaryFile() as file:
                for group in groups:
                    self._ends.append(self._ends[-1] + file.write(_pickled(group)))
                file.flush()
                self._bytes: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self._ends[-1] else b""
        except OSError as error:
            raise UserError(
                f"Cannot keep the encoded rows in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room."
            ) from error
        self._chosen: Sequence[int] = range(len(self._ends) - 1)

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self.select(range(len(self))[index]))
        place = self._chosen[index]
        return pickle.loads(self._bytes[self._ends[place] : self._ends[place + 1]])

    def select(self, indices: Iterable[int]) -> Store:
        part = copy.copy(self)
        part._chosen = array("q", (self._chosen[index] for index in indices))
        return part


def _pickled(group: Group) -> bytes:
    try:
        return pickle.dumps(group)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(f"{group.where} holds an object that cannot be pickled: {error}. Give plain values.") from error
