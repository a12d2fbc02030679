"""Parsing the command line, and the YAML file that `--config` names."""

from __future__ import annotations

import argparse
import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NoReturn, get_origin

from algos.base.algorithm import Algorithm
from algos.config.flag_schema import PLUG_IN_FLAGS, FlagSchema
from algos.config.overrides import layer_of_file
from algos.config.resolution import resolve
from algos.config.training_only import training_flag_names
from algos.config.trl_flags import RENAMED, TRL_ONLY_FLAGS
from algos.config.yaml_settings import ConfigFile, read_config
from sharding import Flag, UserError


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. --help lists the flags.")


def parse(algorithm: type[Algorithm], arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that `arguments` and their `--config` file give, under our names. See `resolve` for what is checked."""
    arguments = [_for_argparse(argument) for argument in arguments]
    early = _parse_early_flags(arguments)
    config = read_config(early["config"], algorithm) if "config" in early else ConfigFile({}, {})
    schema = FlagSchema(algorithm, config.values | early)
    from_command, problems = _parse_all_flags(algorithm, schema, arguments)
    return resolve(algorithm, schema, [layer_of_file(config, schema), from_command], problems)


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


def _parse_all_flags(
    algorithm: type[Algorithm], schema: FlagSchema, arguments: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """The flags, unknown ones among them, and a message for each word that could not be read."""
    usage = "%(prog)s --model MODEL --dataset DATA [flags]"
    parser = _Parser(description=algorithm.__doc__, usage=usage, exit_on_error=False)
    parser.add_argument("--config", metavar="FILE", help="A YAML file with the same settings; flags override it")
    hidden = set() if algorithm.trains else training_flag_names() - schema.algorithm_flags
    for owner, flags in schema.flags_by_owner.items():
        group = parser.add_argument_group(owner.__name__ if owner is algorithm else title_of(owner))
        for flag in flags:
            _add_flag(group, flag, is_hidden=flag.name in hidden)
    for name in TRL_ONLY_FLAGS:
        with suppress(argparse.ArgumentError):  # an algorithm or a plug-in may have a flag of that name
            parser.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)

    arguments, held_out_sets = _without_several_words(arguments, "--eval_dataset")
    for name in ("--vllm_server_base_url", "--server_urls"):  # one text, as it is released as that
        arguments, urls = _without_several_words(arguments, name)
        arguments += [name, " ".join(urls)] if urls else []
    values, left_over, problems = _parse_past_errors(parser, arguments)
    values.pop("config", None)
    for name in _overridden_old_names(schema, arguments):
        values.pop(name, None)
    if held_out_sets:
        values["eval_dataset"] = held_out_sets
    for name, words in values.items():
        if not schema.knows(name):  # one of TRL's
            values[name] = words if len(words) > 1 else next(iter(words), True)

    is_after_unknown_flag = False
    for word in left_over:
        name = word.lstrip("-").partition("=")[0]
        if word.startswith("--no_") and name.removeprefix("no_") in TRL_ONLY_FLAGS - schema.algorithm_flags:
            values[name.removeprefix("no_")] = False
        elif word.startswith("--") and name and not schema.knows(name):
            values[name] = None
            is_after_unknown_flag = True
        elif not is_after_unknown_flag:
            problems.append(f"Unexpected {word!r}. --help lists the flags.")
    return values, problems


def _overridden_old_names(schema: FlagSchema, arguments: list[str]) -> list[str]:
    """The other names of flags that come again later under their own. As with any repeated flag, the last one wins."""
    last_position = {word.partition("=")[0]: position for position, word in enumerate(arguments)}
    return [
        old
        for old, new in RENAMED.items()
        if schema.knows(new)
        and not schema.knows(old)
        and last_position.get(f"--{old}", len(arguments)) < last_position.get(f"--{new}", -1)
    ]


def _without_several_words(arguments: list[str], name: str) -> tuple[list[str], list[str]]:
    """The other arguments, and the words after the flag `name` if it has more than one. One word is no list."""
    if name not in arguments:
        return arguments, []
    start = len(arguments) - arguments[::-1].index(name)
    words = list(takewhile(lambda word: not word.startswith("-"), arguments[start:]))
    if len(words) < 2:
        return arguments, []
    return arguments[: start - 1] + arguments[start + len(words) :], words


def _parse_past_errors(parser: _Parser, arguments: list[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """The values, the words that are left over, and the problems. argparse itself stops at the first of those."""
    problems = []
    while True:
        try:
            namespace, left_over = parser.parse_known_args(arguments)
        except argparse.ArgumentError as error:
            problems.append(f"{error}. --help lists the flags.")
            spellings = (error.argument_name or "").split("/")
            others = [word for word in arguments if word.partition("=")[0] not in spellings]
            if others == arguments:
                parser.error(str(error))
            arguments = others
        else:
            return vars(namespace), left_over, problems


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
