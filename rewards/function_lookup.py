"""Finding the function that a `--reward_funcs` value names, and the value that names a function."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rewards.builtin.reward_names import BUILT_IN, OWN_REWARDS, find_built_in
from sharding import UserError

ACCEPTED_FORMS = (
    f"A reward is a built-in name ({', '.join(OWN_REWARDS)}), one of TRL's or open-r1's (docs/rewards.md), "
    "file.py:function, module.function, or a reward model's id or folder."
)


def is_model(source: Any) -> bool:
    """Whether the reward `source` is a model, or a model's folder or Hub id, rather than a function or its name."""
    if not isinstance(source, str):
        return hasattr(source, "config") and hasattr(source, "state_dict")
    if source in OWN_REWARDS or ".py:" in source or source.endswith(".py"):
        return False
    if source in BUILT_IN:  # a user's model may well be in a folder called `format`
        return any((Path(source) / name).is_file() for name in ("config.json", "adapter_config.json"))
    # A Hub id has a slash or a hyphen, which `module.function` cannot have.
    return Path(source).expanduser().is_dir() or "/" in source or "-" in source


def users_traceback(error: BaseException) -> str:
    """The traceback of an `error` in the user's code, without the frames that imported or called that code."""
    report = traceback.TracebackException.from_exception(error)
    runner_file = str(Path(__file__).parent / "runners" / "in_process.py")
    hidden_files = ("<frozen", __file__, runner_file)  # the first is Python's import machinery
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden_files)]
    return "".join(report.format()).strip()


def check_reward_name(source: Any) -> None:
    """Raise `UserError` if the reward `source` is a name that stands for nothing. No user's code is imported."""
    is_bare_name = isinstance(source, str) and "." not in source and ":" not in source
    if is_bare_name and not is_model(source) and not find_built_in(source):
        raise _unknown_reward(source)


def _unknown_reward(name: str) -> UserError:
    return UserError(f"Unknown reward {name!r}. {ACCEPTED_FORMS}")


def find_function(name: str, imported_files: dict[Path, ModuleType]) -> Callable[..., Any]:
    """The reward function that a name stands for.

    Args:
        name: A built-in name, `file.py:function` or `module.function`.
        imported_files: A cache that this adds to, so that functions from one file share that file's state.
    """
    built_in = find_built_in(name)
    if built_in:
        return built_in
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if source == "rewards" and Path("rewards.py").is_file():  # the user's file, which this package would shadow
        source = "rewards.py"
    is_file = source.endswith(".py")
    is_module = all(word.isidentifier() for word in source.split(".")) and attribute != "py"
    if not (is_file or is_module):
        raise _unknown_reward(name)

    try:
        module = _import_file(Path(source).expanduser(), imported_files) if is_file else importlib.import_module(source)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        # Either the named module itself is missing, or its code failed, perhaps at an import of its own.
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise UserError(f"Cannot import the reward {name!r}: {error}. {ACCEPTED_FORMS}") from error
        raise UserError(f"Cannot import the reward {name!r}. Fix this:\n{users_traceback(error)}") from error

    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{source} has no function {attribute!r}. Check --reward_funcs.")
    return function


def _import_file(path: Path, imported_files: dict[Path, ModuleType]) -> ModuleType:
    resolved = path.resolve()
    if resolved in imported_files:
        return imported_files[resolved]

    # The module gets a name of its own, because the file may well be called rewards.py.
    name = "_reward_file_" + hashlib.sha256(bytes(resolved)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"There is no Python file {str(path)!r}. Check --reward_funcs.")
    folder = str(resolved.parent)
    if folder not in sys.path:
        sys.path.append(folder)  # so that the file can import the modules beside it
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    imported_files[resolved] = module
    return module


def name_for_config(function: Callable[..., Any]) -> str | None:
    """The `--reward_funcs` value that finds `function` again, as it is written to a run's config.yaml.

    It is None for a function that cannot be imported by name, such as a lambda or one in the training script.
    """
    name = getattr(function, "__name__", "")
    if BUILT_IN.get(name) is function:
        return name
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module is None or getattr(module, name, None) is not function:
        return None
    if module.__name__ == "__main__":  # importing the training script could run it again
        return None
    if module.__package__:
        return f"{module.__name__}.{name}"
    file = getattr(module, "__file__", None) or ""
    return f"{Path(file).resolve()}:{name}" if file.endswith(".py") else None
