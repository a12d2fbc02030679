"""How the packages export names: without importing torch, and under the module paths of earlier releases."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


def lazy_getattr(module: str, targets: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which imports each name in `targets` from its `module:name` on first use."""

    def get(name: str) -> Any:
        if name not in targets:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(targets[name])

    return get


def lazy_exports(package: str, names_by_module: Mapping[str, list[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, which imports each name from its module on first use."""
    targets = {name: f"{module}:{name}" for module, names in names_by_module.items() for name in names}
    return lazy_getattr(package, targets)


def keep_old_module(name: str, **targets: str) -> None:
    """Keep `from name import X` working after the module has moved. Each keyword gives an X as `module:name`.

    This is for the classes that a released method takes or hands to a plug-in, and that no package exported then.
    """
    module = ModuleType(name)
    vars(module).update(__getattr__=lazy_getattr(name, targets), __path__=[])
    sys.modules[name] = module
    parent, _, leaf = name.rpartition(".")
    setattr(import_module(parent), leaf, module)
