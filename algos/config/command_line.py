"""Parsing the command line, and the YAML file that `--config` names."""

from __future__ import annotations

import argparse
import inspect
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, get_origin

from algos.base.algorithm import Algorithm
from algos.config.flag_schema import PLUG_IN_FLAGS, FlagSchema
from algos.config.training_only import training_flag_names
from algos.config.trl_flags import TRL_ONLY_FLAGS
from algos.config.yaml_settings import ConfigFile, read_config
from algos.outputs.config_yaml import IN_MEMORY
from algos.trainer.options import TRL_BATCH_SIZE_FLAGS
from sharding import Flag, UserError

_DATA_FLAGS = ("dataset_name", "datasets")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the flags.")


def parse(algorithm: type[Algorithm], arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that `arguments` and their `--config` file give, by name. Their values are not checked yet."""
    arguments = [_for_argparse(argument) for argument in arguments]
    early = _parse_early_flags(arguments)
    config = read_config(early["config"], algorithm) if "config" in early else ConfigFile({}, {})
    schema = FlagSchema(algorithm, config.values | early)
    from_file = {key: config.as_text[key] if schema.takes_text(key) else value for key, value in config.values.items()}
    from_command = _parse_all_flags(algorithm, schema, arguments)

    values = schema.canonical(_without_replaced_plug_ins(from_file, algorithm, schema))
    # The command overrides the file's batch size, whichever of the two ways each gives it in.
    if from_command.keys() & TRL_BATCH_SIZE_FLAGS:
        values.pop("prompts_per_step", None)
    if "prompts_per_step" in from_command:
        values = {name: value for name, value in values.items() if name not in TRL_BATCH_SIZE_FLAGS}
    # It overrides the file's data too, whether that is one data set or a mixture.
    if from_command.keys() & _DATA_FLAGS:
        values = {name: value for name, value in values.items() if name not in _DATA_FLAGS}
    values |= schema.canonical(from_command)

    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        if IN_MEMORY in items:
            raise UserError(f"That run's {name} was a Python object, which its config cannot hold. Give --{name}.")
    return values


def _for_argparse(argument: str) -> str:
    if re.fullmatch(r"-[\d.]+[eE][-+]?\d+", argument):
        return f" {argument}"  # or a number such as -1e-2 would be taken for a flag
    name, equals, value = argument.partition("=")
    if not name.startswith("--"):
        return argument
    return f"--{name[2:].replace('-', '_')}{equals}{value}"


def _parse_early_flags(arguments: list[str]) -> dict[str, Any]:
    """Those that decide which other flags there are."""
    parser = _Parser(add_help=False)
    parser.add_argument("--config")
    for name in PLUG_IN_FLAGS:
        parser.add_argument(f"--{name}", nargs="?")
    known, _ = parser.parse_known_args(arguments)
    return vars(known)


def _parse_all_flags(algorithm: type[Algorithm], schema: FlagSchema, arguments: list[str]) -> dict[str, Any]:
    parser = _Parser(description=algorithm.__doc__, usage="%(prog)s --model MODEL --dataset DATA [flags]")
    parser.add_argument("--config", metavar="FILE", help="A YAML file with the same settings; flags override it")
    hidden = set() if algorithm.trains else training_flag_names() - schema.algorithm_flags
    for owner, flags in schema.flags_by_owner.items():
        group = parser.add_argument_group(owner.__name__ if owner is algorithm else title_of(owner))
        for flag in flags:
            _add_flag(group, flag, is_hidden=flag.name in hidden)
    for name in TRL_ONLY_FLAGS:
        with suppress(argparse.ArgumentError):  # an algorithm or a plug-in may have a flag of that name
            parser.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)

    namespace, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        schema.canonical({name: None})  # which raises with the nearest flag, unless there is one of this name
        parser.error(f"Unexpected {unknown[0]!r}")

    values = vars(namespace)
    values.pop("config", None)
    for name, words in values.items():
        if not schema.knows(name):  # one of TRL's
            values[name] = " ".join(words) if words else True
    return values


def title_of(group: type) -> str:
    """The heading of a group of flags: the first sentence of its docstring."""
    first_line = inspect.cleandoc(group.__doc__ or "").partition("\n")[0]
    is_generated = first_line.startswith(f"{group.__name__}(")  # by dataclasses, for a class without one
    return group.__name__ if is_generated else first_line.partition(". ")[0].removesuffix(".")


def _add_flag(group: Any, flag: Flag, is_hidden: bool) -> None:
    text = flag.help
    default = " ".join(map(str, flag.default)) if isinstance(flag.default, list) else flag.default
    if default not in (None, ""):
        text += f" (default: {default})"
    if flag.choices:
        text += f". One of: {', '.join(map(str, flag.choices))}"

    options: dict[str, Any]
    if flag.type is bool:
        options = {"nargs": "?", "const": True, "metavar": "true|false"}
        group.add_argument(f"--no_{flag.name}", dest=flag.name, action="store_false", help=argparse.SUPPRESS)
    elif flag.name == "resume_from_checkpoint":
        options = {"nargs": "?", "const": True, "metavar": "PATH"}
    else:
        options = {"nargs": "+" if get_origin(flag.type) is list else None, "metavar": "VALUE"}
    names = [f"--{name}" for name in (flag.name, flag.alias) if name]
    group.add_argument(*names, help=argparse.SUPPRESS if is_hidden else text.replace("%", "%%"), **options)


def _without_replaced_plug_ins(
    from_file: dict[str, Any], algorithm: type[Algorithm], schema: FlagSchema
) -> dict[str, Any]:
    """The file's settings, without the flags of a plug-in that the command has replaced by another class."""
    unknown = [name for name in from_file if not schema.knows(name) and name not in TRL_ONLY_FLAGS]
    if not unknown:
        return from_file
    files_schema = FlagSchema(algorithm, from_file)
    unused = [name for name in unknown if files_schema.knows(name)]
    for name in unused:
        warnings.warn(f"The config's {name} has no effect, as it is for a plug-in that is not in use.", stacklevel=4)
    return {name: value for name, value in from_file.items() if name not in unused}
