"""Our other packages have common names, and a user's own rewards.py may come first on the path."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def import_siblings() -> None:
    """Import them from beside this one."""
    root = Path(__file__).parents[1]
    for name in ("sharding", "rewards", "rollout"):
        if name in sys.modules:
            file = Path(getattr(sys.modules[name], "__file__", None) or name)
            if file.parent.resolve() != (root / name).resolve():
                raise ImportError(f"{file} has the name of policy-zoo's package `{name}`. Rename it.")
        elif (spec := PathFinder.find_spec(name, [str(root)])) and spec.loader:
            spec.loader.exec_module(sys.modules.setdefault(name, module_from_spec(spec)))


import_siblings()
