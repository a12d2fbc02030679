"""Finding the function that a `--reward_funcs` value names, and the value that names a function."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from rewards.builtin.reward_names import BUILT_IN, OWN_REWARDS, find_built_in
from sharding import UserError, import_source, users_traceback
from sharding.user_code import split_import_name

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


def reward_traceback(error: BaseException) -> str:
    """The traceback of an `error` in a reward, without the frames that imported or called it."""
    runners = str(Path(__file__).parent / "runners")
    return users_traceback(error, __file__, runners, str(Path(futures.__file__).parent))


def check_reward_name(source: Any) -> None:
    """Raise `UserError` if the reward `source` is a name that stands for nothing. No user's code is imported."""
    is_bare_name = isinstance(source, str) and "." not in source and ":" not in source
    if is_bare_name and not is_model(source) and not find_built_in(source):
        raise _unknown_reward(source)


def _unknown_reward(name: str) -> UserError:
    return UserError(f"Unknown reward {name!r}. {ACCEPTED_FORMS}")


def find_function(name: str) -> Callable[..., Any]:
    """The reward function that `name` stands for: a built-in name, `file.py:function` or `module.function`."""
    built_in = find_built_in(name)
    if built_in:
        return built_in
    source, attribute = split_import_name(name)
    if source == "rewards" and Path("rewards.py").is_file():  # the user's file, which this package would shadow
        source = "rewards.py"
    is_file = source.endswith(".py")
    is_module = all(word.isidentifier() for word in source.split(".")) and attribute != "py"
    if not (is_file or is_module):
        raise _unknown_reward(name)

    try:
        module = import_source(source, "reward_funcs")
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        # Either the named module itself is missing, or its code failed, perhaps at an import of its own.
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise UserError(f"Cannot import the reward {name!r}: {error}. {ACCEPTED_FORMS}") from error
        raise UserError(f"Cannot import the reward {name!r}. Fix this:\n{reward_traceback(error)}") from error

    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{source} has no function {attribute!r}. Check --reward_funcs.")
    return function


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
