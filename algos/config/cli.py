"""The command line of any Algorithm, made from its fields and the shared settings."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import signal
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, fields
from typing import Any, Literal, NoReturn, get_args, get_origin

from algos.api import train
from algos.base.algorithm import Algorithm
from algos.config import trl
from algos.config.file import IN_MEMORY, read_config
from algos.config.flags import canonical, field_type
from algos.config.settings import TRL_STEP_SIZE, Settings
from sharding.errors import RunError, UserError, report
from sharding.launch.environment import launched_ranks


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the flags.")


def _add_flags(parser: argparse.ArgumentParser, cls: type, taken: Collection[str] = ()) -> None:
    group = parser.add_argument_group(cls.__name__)
    for item in fields(cls):
        if item.name in taken:
            continue
        kind, _ = field_type(cls, item.name)
        is_list = get_origin(kind) is list
        single = get_args(kind)[0] if is_list else kind
        default = item.default if item.default_factory is MISSING else " ".join(map(str, item.default_factory()))
        text = item.metadata.get("help", "") + ("" if default in (None, MISSING, "") else f" (default: {default})")
        options: dict[str, Any] = {"nargs": "+" if is_list else None, "metavar": "VALUE"}
        if kind is bool:
            options = {"nargs": "?", "const": True, "metavar": "true|false"}
            group.add_argument(f"--no_{item.name}", dest=item.name, action="store_false", help=argparse.SUPPRESS)
        elif item.name == "resume_from_checkpoint":
            options = {"nargs": "?", "const": True, "metavar": "PATH"}
        elif get_origin(single) is Literal:
            text += f". One of: {', '.join(map(str, get_args(single)))}"
        names = [f"--{name}" for name in (item.name, item.metadata.get("alias")) if name]
        group.add_argument(*names, help=text.replace("%", "%%"), **options)


def _for_argparse(argument: str) -> str:
    if re.fullmatch(r"-[\d.]+[eE][-+]?\d+", argument):
        return f" {argument}"  # or it would be taken for a flag
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument


def parse(algorithm: type[Algorithm], arguments: Sequence[str]) -> dict[str, Any]:
    """The settings that `--config` and the flags give. Their values are checked when the dataclasses are made."""
    parser = _Parser(
        description=algorithm.__doc__,
        usage="%(prog)s --model MODEL --dataset DATA [flags]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="YAML with the same settings; flags override it")
    own = {item.name for item in fields(algorithm)}
    _add_flags(parser, algorithm)
    for cls in reversed(Settings.__bases__):
        _add_flags(parser, cls, taken=own)
    for name in trl.FLAGS:
        with suppress(argparse.ArgumentError):  # an algorithm may have a flag of that name
            parser.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)
    namespace, unknown = parser.parse_known_args([_for_argparse(argument) for argument in arguments])
    if unknown:
        canonical({unknown[0].lstrip("-").partition("=")[0]: None}, algorithm, Settings)  # names the nearest flag
        parser.error(f"Unexpected {unknown[0]!r}")

    flags: dict[str, Any] = {
        name: (" ".join(x) if x else True) if name in trl.FLAGS and name not in own else x
        for name, x in vars(namespace).items()
    }
    values = read_config(flags.pop("config"), algorithm) if "config" in flags else {}
    if flags.keys() & TRL_STEP_SIZE:  # flags override the file's step size, whichever way each gives it
        values.pop("prompts_per_step", None)
    if "prompts_per_step" in flags:
        values = {name: value for name, value in values.items() if name not in TRL_STEP_SIZE}
    values |= canonical(flags, algorithm, Settings)
    for name, value in values.items():
        if IN_MEMORY in (value if isinstance(value, list) else [value]):
            raise UserError(f"That run's {name} was a Python object, which its config cannot hold. Give --{name}.")
    return values


@contextmanager
def short_errors() -> Iterator[None]:
    """End without a traceback: with status 2 for the user's fault, or 1 if the run could not go on."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        yield
    except (UserError, FloatingPointError, RunError) as error:
        status = report(error)
        _say_how_to_resume(error)
        sys.exit(status)
    except KeyboardInterrupt as error:
        _say_how_to_resume(error)
        sys.exit(128 + getattr(error, "number", signal.SIGINT))


def _say_how_to_resume(error: BaseException) -> None:
    if (folder := getattr(error, "resume_from", None)) is None or os.environ.get("RANK", "0") != "0":
        return
    spec, ranks = getattr(sys.modules["__main__"], "__spec__", None), launched_ranks()
    local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    program = ["-m", spec.name] if spec else [sys.argv[0]]
    launcher = [sys.executable] if ranks == 1 else ["torchrun", "--nproc-per-node", str(local)]
    command = [*launcher, *program, f"--config={folder / 'config.yaml'}", "--resume_from_checkpoint"]
    nodes = "" if local >= ranks else ", with your flags for several nodes"
    print(f"To resume{nodes}:\n  {shlex.join(command)}", file=sys.stderr, flush=True)


def main(algorithm: type[Algorithm], arguments: Sequence[str] | None) -> None:
    with short_errors():
        values = parse(algorithm, sys.argv[1:] if arguments is None else arguments)
        own = {item.name: values.pop(item.name) for item in fields(algorithm) if item.name in values}
        train(algorithm(**own), **values)
