"""Making the callbacks that `--callbacks` names."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from algos.base.callback import Callback
from sharding import UserError


def load_callbacks(names: Sequence[str]) -> list[Callback]:
    """A callback for each `file.py:Name` or `module:Name`. That is a class without arguments, or an instance."""
    modules: dict[str, ModuleType] = {}  # so that the callbacks of one file share its state
    callbacks = []
    for name in names:
        source, _, attribute = name.rpartition(":")
        if source not in modules:
            modules[source] = _import(source)
        if not hasattr(modules[source], attribute):
            raise UserError(f"{source} has no {attribute!r}. Check --callbacks.")
        callbacks.append(_instance_of(getattr(modules[source], attribute), name))
    return callbacks


def _import(source: str) -> ModuleType:
    try:
        return _import_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import {source} for --callbacks. Fix this:\n{_users_traceback(error)}") from error


def _import_file(path: Path) -> ModuleType:
    # The module gets a name of its own, because the file may have that of an installed package.
    name = "_callback_file_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {str(path)!r}. Check --callbacks.")
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # so that the file can import the modules beside it
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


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


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    hidden_files = ("<frozen", __file__, importlib.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden_files)]
    return "".join(report.format()).strip()
