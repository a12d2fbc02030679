"""Importing the user's code from a name such as `file.py:Name`, and showing where that code has failed."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from sharding.errors import UserError

_IMPORT_MACHINERY = ("<frozen", importlib.__file__, __file__)
_imported_files: dict[Path, ModuleType] | None = None  # None outside `importing_files_once`


@contextmanager
def importing_files_once() -> Iterator[None]:
    """A context in which each file is run once, so that all that this process takes from it shares its state."""
    global _imported_files
    outer = _imported_files
    _imported_files = {} if outer is None else outer
    try:
        yield
    finally:
        _imported_files = outer


def import_source(source: str, flag_name: str) -> ModuleType:
    """The module for `source`, which is a .py file's path or a module's name. An error names the flag `flag_name`."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).expanduser()
    resolved = path.resolve()
    imported = {} if _imported_files is None else _imported_files
    if resolved in imported:
        return imported[resolved]

    # The module gets a name of its own, because the file may have that of a package, as rewards.py does.
    name = "_user_file_" + hashlib.sha256(bytes(resolved)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {str(path)!r}. Check --{flag_name}.")
    folder = str(resolved.parent)
    if folder not in sys.path:
        sys.path.append(folder)  # so that the file can import the modules beside it
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    imported[resolved] = module
    return module


def split_import_name(name: str) -> tuple[str, str]:
    """The file or module in `name`, and the attribute. The first is empty if `name` has neither a `:` nor a `.`."""
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    return source, attribute


def import_named(name: str, flag_name: str) -> Any:
    """The object that `name` stands for: `file.py:Name`, `module:Name` or `module.Name`.

    Any fault raises a UserError, which names the flag `flag_name`.
    """
    source, attribute = split_import_name(name)
    if not source or not attribute.isidentifier() or (attribute == "py" and ":" not in name):
        raise UserError(f"--{flag_name} takes file.py:Name or module:Name, not {name!r}.")
    try:
        module = import_source(source, flag_name)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import {source} for --{flag_name}. Fix this:\n{users_traceback(error)}") from error
    if not hasattr(module, attribute):
        raise UserError(f"{source} has no {attribute!r}. Check --{flag_name}.")
    return getattr(module, attribute)


def users_traceback(error: BaseException, *hidden_paths: str) -> str:
    """The traceback of an `error` in the user's code, without its import, and the frames in any of `hidden_paths`."""
    report = traceback.TracebackException.from_exception(error)
    hidden = (*_IMPORT_MACHINERY, *hidden_paths)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    return "".join(report.format()).strip()
