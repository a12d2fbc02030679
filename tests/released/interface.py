"""Describing the public interface as JSON: exported names, what plug-ins are handed, and the commands' flags."""

import argparse
import dataclasses
import importlib
import inspect
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

from algos import GRPO, train
from rewards import Scorer, length_penalty
from tests.released.examples.engine import SecondCopy
from tests.released.examples.sharder import SplitOptimizer
from tests.released.plugins import spread
from tests.released.tools import run_command

PACKAGES = ["algos", "rewards", "rollout", "sharding"]
# With the least that each needs. A reward that is given by name would start a worker process.
_ONLINE = "--dataset rows.jsonl --reward_funcs length_penalty --reward_workers 0"
TRAINING_COMMANDS = {"algos.grpo": _ONLINE, "algos.remax": _ONLINE, "algos.dpo": "--dataset pairs.jsonl"}
OTHER_COMMANDS = ["algos.export", "algos.report", "algos.demo", "rollout.conformance", "sharding.conformance"]


def plain(value):
    """`value` as JSON. Raises TypeError unless it is plain data."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(plain(item) for item in value)
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    raise TypeError(type(value))


def _default(value):
    try:
        return plain(value)
    except TypeError:
        return f"<{getattr(value, '__name__', 'object')}>"


def _parameters(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            entry["default"] = _default(parameter.default)
        described.append(entry)
    return described


def _fields(cls):
    described = {}
    for field in dataclasses.fields(cls):
        described[field.name] = {}
        if field.default is not dataclasses.MISSING:
            described[field.name]["default"] = _default(field.default)
        elif field.default_factory is not dataclasses.MISSING:
            described[field.name]["default"] = _default(field.default_factory())
    return described


def _describe_class(cls):
    exported = exported_names().values()
    bases = [base for base in cls.__mro__[1:] if base in exported or base.__module__ == "builtins"]
    return {
        "bases": [base.__name__ for base in bases],
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "fields": _fields(cls) if dataclasses.is_dataclass(cls) else {},
    }


def describe(value):
    """A class's bases and fields, a function's parameters, or plain data. Of anything else, only that it exists."""
    if inspect.isclass(value):
        return _describe_class(value)
    if inspect.isroutine(value) and callable(value):  # a cached property is only the first
        return {"parameters": _parameters(value)}
    try:
        return {"value": plain(value)}
    except TypeError:
        return {}


def exported_names():
    """Each object in a package's `__all__`, under a name such as `algos.GRPO`."""
    modules = [importlib.import_module(package) for package in PACKAGES]
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


# The first object of each kind that the plug-ins below get.
_handed: dict[str, Any] = {}


class RecordingAlgorithm(GRPO):
    def encode(self, row, encoder):
        if row.columns["answer"] == 0:  # rows are encoded in several threads, so any may come first
            _handed.setdefault("row", row)
            _handed.setdefault("row.layout", row.layout)
            _handed.setdefault("encoder", encoder)
        return super().encode(row, encoder)

    def collect(self, step):
        _handed.setdefault("step", step)
        return super().collect(step)

    def loss(self, batch):
        _handed.setdefault("batch", batch)
        return super().loss(batch)


class RecordingSharder(SplitOptimizer):
    def place(self, model, trainable):
        _handed.setdefault("model_to_place", model)
        return super().place(model, trainable)

    def step(self, learning_rate):
        _handed.setdefault("sharder", self)
        _handed.setdefault("sharder.options", self.options)
        _handed.setdefault("sharder.options.lora", self.options.lora)
        _handed.setdefault("sharder.ranks", self.ranks)
        _handed.setdefault("sharder.policy", self.policy)
        _handed.setdefault("sharder.policy.placement", self.policy.placement)
        return super().step(learning_rate)


class RecordingRollout(SecondCopy):
    def sync(self):
        _handed.setdefault("rollout", self)
        _handed.setdefault("setup", self.setup)
        _handed.setdefault("setup.options", self.setup.options)
        super().sync()


def recording_reward(**keywords):
    _handed.setdefault("reward_keywords", argparse.Namespace(**keywords))
    _handed.setdefault("trainer_state", keywords["trainer_state"])
    return spread(keywords["completion_ids"])


def live_objects():
    """Train for one step in the working directory, and return what the plug-ins were handed, and a Scorer."""
    _handed.clear()
    train(
        RecordingAlgorithm(num_generations=2, max_completion_length=4),
        model="model",
        dataset="rows.jsonl",
        output_dir="run",
        reward_funcs=[recording_reward],
        sharding=f"{__name__}:RecordingSharder",
        rollout=f"{__name__}:RecordingRollout",
        lora_r=2,
        lora_alpha=4,
        lora_target_modules=["q_proj"],
        prompts_per_step=2,
        max_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        write_report=False,
    )
    with closing(Scorer([length_penalty], max_completion_length=4)) as scorer:
        return _handed | {"scorer": scorer}


def parser_actions(command):
    """Those of the parser that answers the command's --help."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        run_command(f"{command} --help")
    parser = print_help.call_args.args[0]
    return parser._actions


def describe_flags(actions):
    """Each spelling of each flag. A positional argument goes by its place, as its name is never typed."""
    positionals = [action for action in actions if not action.option_strings]
    described = {}
    for action in actions:
        spellings = [name for other in actions if other.dest == action.dest for name in other.option_strings]
        for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            described[name] = {
                "nargs": action.nargs,
                "const": _default(action.const),
                "default": _default(action.default),
                "required": action.required,
                "choices": list(action.choices or []),
                "same_setting": [other for other in spellings if other != name],
            }
    return described


def default_settings(command):
    """Run a training command in the working directory, with as few flags as it takes, and return its config.yaml."""
    flags = f"--model_name_or_path model --output_dir run {TRAINING_COMMANDS[command]}"
    run_command(f"{command} {flags}")
    return yaml.safe_load(Path("run/config.yaml").read_text())
