"""Making the callbacks that `--callbacks` names."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from algos.base.callback import Callback
from sharding import UserError, import_named, importing_files_once


def load_callbacks(names: Sequence[str]) -> list[Callback]:
    """A callback for each `file.py:Name` or `module:Name`. That is a class without arguments, or an instance."""
    with importing_files_once():
        return [_instance_of(import_named(name, "callbacks"), name) for name in names]


def _instance_of(found: object, name: str) -> Callback:
    if isinstance(found, Callback):
        return found
    if not (isinstance(found, type) and issubclass(found, Callback)):
        raise UserError(f"--callbacks {name} is not an algos.Callback. Subclass that; docs/reports.md has its methods.")
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise UserError(
            f"--callbacks {name} is made without arguments, and is {error}. "
            "Give that a default, or make an instance in the file and name the instance."
        ) from None
    return found()
