"""From a `--reward_funcs` value to a function, and back."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rewards.answers import accuracy, exact_match
from rewards.shape import length_penalty, overlong_penalty, regex_format, think_format
from sharding import UserError

_FUNCTIONS = (accuracy, exact_match, regex_format, think_format, length_penalty, overlong_penalty)
BUILT_IN: dict[str, Callable[..., Any]] = {function.__name__: function for function in _FUNCTIONS}
FORMS = (
    f"A reward is a built-in name ({', '.join(BUILT_IN)}), file.py:function, module.function, "
    "or a reward model's id or folder."
)


def is_model(source: Any) -> bool:
    if not isinstance(source, str):
        return hasattr(source, "config") and hasattr(source, "state_dict")
    if source in BUILT_IN or ".py:" in source or source.endswith(".py"):
        return False
    return Path(source).expanduser().is_dir() or bool(re.search("[/-]", source))


def users_traceback(error: BaseException) -> str:
    """Without our own frames, or those of the import machinery."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).with_name(name)) for name in ("names.py", "functions.py"))
    hidden = ("<frozen", *ours)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    return "".join(report.format()).strip()


def _import_file(path: Path) -> Any:
    # Under a name of its own, since the file may well be called rewards.py.
    name = "_reward_file_" + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {str(path)!r}. Check --reward_funcs.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the modules beside it
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_function(name: str, files: dict[Path, Any]) -> Callable[..., Any]:
    """`files` keeps those that have been imported, so that functions from one file share its state."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if source == "rewards" and Path("rewards.py").is_file():
        source = "rewards.py"
    try:
        if source.endswith(".py"):
            path = Path(source).expanduser()
            module = files[path.resolve()] = files.get(path.resolve()) or _import_file(path)
        elif all(part.isidentifier() for part in source.split(".")) and attribute != "py":
            module = importlib.import_module(source)
        else:
            raise UserError(f"Unknown reward {name!r}. {FORMS}")
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise UserError(f"Cannot import the reward {name!r}: {error}. {FORMS}") from error
        raise UserError(f"Cannot import the reward {name!r}. Mend this:\n{users_traceback(error)}") from error
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f"{source} has no function {attribute!r}. Check --reward_funcs.")
    return function


def name_for_config(function: Callable[..., Any]) -> str | None:
    """The `--reward_funcs` value that finds `function` again, if there is one."""
    name, module = getattr(function, "__name__", ""), sys.modules.get(getattr(function, "__module__", ""))
    if BUILT_IN.get(name) is function:
        return name
    if module is None or getattr(module, name, None) is not function:
        return None
    if module.__name__ == "__main__":  # importing the training script could run it again
        return None
    if module.__package__:
        return f"{module.__name__}.{name}"
    file = getattr(module, "__file__", None) or ""
    return f"{Path(file).resolve()}:{name}" if file.endswith(".py") else None
