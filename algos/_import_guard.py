"""Our other packages have common names, so a user's own rewards.py may shadow one. This imports ours first."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_ROOT = Path(__file__).parents[1]


def _import_ours(name: str) -> None:
    """Import the package `name` from beside this one, wherever else the path would find that name."""
    if name in sys.modules:
        file = Path(getattr(sys.modules[name], "__file__", None) or name)
        if file.parent.resolve() != (_ROOT / name).resolve():
            raise ImportError(f"{file} has the name of policy-zoo's package `{name}`. Rename it.")
        return
    spec = PathFinder.find_spec(name, [str(_ROOT)])
    if spec and spec.loader:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


for _name in ("sharding", "rewards", "rollout"):
    _import_ours(_name)
