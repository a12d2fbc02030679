"""The `policy-zoo` command. `policy-zoo NAME ...` does what `python -m algos.NAME ...` does."""

from __future__ import annotations

import ast
import difflib
import pkgutil
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from pathlib import Path

from algos.outputs.exit_status import short_errors
from sharding import UserError

PROGRAM = "policy-zoo"
_MAIN_CALL = re.compile(r'^if __name__ == "__main__":\n +(\w+)', re.MULTILINE)


@dataclass(frozen=True)
class _Command:
    module: str
    file: Path

    @property
    def summary(self) -> str:
        """The first line of its class's docstring, or else of the module's. The module is read and not imported."""
        source = self.file.read_text(encoding="utf-8")
        tree = ast.parse(source)
        called = _MAIN_CALL.findall(source)
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in called]
        docstring = ast.get_docstring(classes[0] if classes else tree) or ""
        line = re.sub(r"^`python -m .*?`: ", "", docstring.partition("\n")[0])
        return line[:1].upper() + line[1:]


def find_commands() -> dict[str, _Command]:
    """The modules and packages in `algos` that can be run, by name."""
    folder = Path(__file__).parent
    commands = {}
    for _, name, is_package in pkgutil.iter_modules([str(folder)]):
        module = f"{name}.__main__" if is_package else name
        file = folder / f"{module.replace('.', '/')}.py"
        if not name.startswith("_") and file.is_file() and _MAIN_CALL.search(file.read_text(encoding="utf-8")):
            commands[name] = _Command(f"algos.{module}", file)
    return commands


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that the first of `arguments` names, or list the commands."""
    given, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    commands = find_commands()
    if given in ("-h", "--help"):
        print(_listing(commands))
        return
    name = given.replace("-", "_")
    if name not in commands:
        with short_errors():
            nearest = difflib.get_close_matches(name.lower(), commands, n=1, cutoff=0.5)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"Start with one of: {', '.join(commands)}."
            raise UserError(f"There is no command {given!r}. {advice}")
    sys.argv = [f"{PROGRAM} {name}", *flags]
    _run_as_main(commands[name])


def _listing(commands: dict[str, _Command]) -> str:
    width = max(map(len, commands))
    lines = [f"  {name:{width}}  {command.summary}" for name, command in commands.items()]
    return "\n".join([f"usage: {PROGRAM} NAME [flags]\n", *lines, f"\n{PROGRAM} NAME --help lists a command's flags."])


def _run_as_main(command: _Command) -> None:
    """As `python -m` does. runpy would replace `sys.argv[0]`, from which `--help` takes the command's name."""
    working_directory = str(Path.cwd())
    if not sys.flags.safe_path and working_directory not in sys.path[:1]:
        sys.path.insert(0, working_directory)  # our packages are imported already, so a rewards.py hides none
    spec = find_spec(command.module)
    assert spec is not None
    module = module_from_spec(spec)
    module.__name__ = "__main__"
    sys.modules["__main__"] = module  # the hint on how to resume names this module
    exec(compile(command.file.read_bytes(), command.file, "exec", dont_inherit=True), vars(module))


if __name__ == "__main__":
    main()
