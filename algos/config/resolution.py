"""From settings as they were given to checked ones. Whatever is wrong with them is reported in one error."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from algos.base.algorithm import Algorithm
from algos.config.flag_schema import FlagSchema
from algos.config.launcher import settings_for_launch
from algos.config.overrides import merge
from algos.config.settings import Settings
from algos.config.translation import Translation
from algos.config.translators import translate
from algos.data.seed_rows import DEFAULT_SEEDS
from algos.outputs.config_yaml import IN_MEMORY
from algos.report.trackers import require_trackers_installed
from rewards import check_reward_name
from sharding import UserError

_NOT_GIVEN = (None, "none", "None")


def resolve(
    algorithm: Algorithm | type[Algorithm],
    schema: FlagSchema,
    layers: Sequence[Mapping[str, Any]],
    problems: Sequence[str] = (),
    trls_defaults: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Merge `layers`, translate TRL's settings in them, and say so in one warning.

    The values are left to `check_settings`. Only if a name is unknown or refused, or there are `problems` already, are
    they checked here, so that the error lists their faults too. `trls_defaults` come before the first layer.
    """
    translation = Translation(schema, problems=[*schema.problems, *problems])
    merge(translation, [trls_defaults or {}, *layers])
    for name, value in translation.values.items():
        if translation.layer_of[name] == 0 and schema.knows(name):
            translation.note("TRL's default", {name: value})
    translate(translation)
    values = translation.values | translation.users_values
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, str) and item == IN_MEMORY for item in items):
            message = f"That run's {name} was a Python object, which its config cannot hold. Give --{name}."
            translation.problems.append(message)

    block = translation.block()
    if block and os.environ.get("RANK", "0") == "0":
        warnings.warn(block, stacklevel=4)
    if translation.problems:
        check_settings(algorithm, values, translation.problems)
    return values


def check_settings(
    algorithm: Algorithm | type[Algorithm], values: Mapping[str, Any], earlier_problems: Sequence[str] = ()
) -> tuple[Algorithm, Settings]:
    """The algorithm with its own flags among `values`, and the others as `Settings`.

    Raises:
        UserError: With the `earlier_problems`, and every fault in `values`.
    """
    schema = FlagSchema(algorithm if isinstance(algorithm, type) else type(algorithm), values)
    problems = [*earlier_problems, *schema.problems]
    own = {name: value for name, value in values.items() if name in schema.algorithm_flags}
    shared = {name: value for name, value in values.items() if name not in own}
    if own or isinstance(algorithm, type):
        make = algorithm if isinstance(algorithm, type) else partial(replace, algorithm)
        algorithm = _made_despite_faults(lambda flags: make(**flags), own, problems) or algorithm
    if not algorithm.trains and shared.get("dataset_name") is None:
        shared["dataset_name"] = shared.pop("eval_dataset", None)
    has_environment = any(shared.get(name) not in _NOT_GIVEN for name in ("environment", "environment_factory"))
    if has_environment and shared.get("dataset_name") is None and not shared.get("datasets"):
        shared["dataset_name"] = DEFAULT_SEEDS

    try:
        settings = settings_for_launch(shared, schema.groups, algorithm.flag_defaults)
        groups = vars(settings)
    except UserError as error:  # which is the first faulty group's
        groups = _sound_groups(schema, {**algorithm.flag_defaults, **shared}, problems)
        problems += str(error).splitlines()
    problems += _problems_with_plug_ins(algorithm, schema, groups, has_environment)
    missing = _missing_packages(groups)
    if len(problems) + len(missing) > 1:  # one alone is left to the stage that needs it, which knows on which ranks
        problems += missing

    if problems:
        raise _listing(problems)
    assert isinstance(algorithm, Algorithm)
    return algorithm, settings


def _sound_groups(schema: FlagSchema, values: Mapping[str, Any], problems: list[str]) -> dict[str, Any]:
    """The groups that can be made without their faulty flags. The faults are added to `problems`."""
    with warnings.catch_warnings(action="ignore"):
        groups = {
            name: _made_despite_faults(group.from_flags, values, problems) for name, group in schema.groups.items()
        }
    return {name: group for name, group in groups.items() if group is not None}


def _made_despite_faults(make: Callable[[dict[str, Any]], Any], values: Mapping[str, Any], problems: list[str]) -> Any:
    """What `make` gives for `values`, or None. It stops at a fault, so it is called again without that flag."""
    left_out: set[str] = set()
    while True:
        try:
            return make({name: value for name, value in values.items() if name not in left_out})
        except UserError as error:
            faulty = set()
            for line in str(error).splitlines():  # one for each bad value
                named = re.findall(r"--(\w+)", line)
                if left_out.isdisjoint(named):  # or else leaving that flag out may be the cause
                    problems.append(line)
                faulty.update([name for name in named if name in values and name not in left_out][:1])
            if not faulty:
                return None
            left_out |= faulty


def _problems_with_plug_ins(
    algorithm: Algorithm | type[Algorithm], schema: FlagSchema, groups: Mapping[str, Any], has_environment: bool
) -> Iterator[str]:
    """What can be told about the rewards, the environment and the callbacks from their names."""
    title = schema.algorithm.__name__
    if "episodes" in groups and groups["episodes"].has_episodes and not schema.may_sample:
        yield f"{title} does not sample, so it takes no --environment, --environment_factory or --tools."
    if "rewards" in groups:
        rewards = groups["rewards"].reward_funcs
        if algorithm.needs_rewards is True and not rewards and not has_environment:
            yield f"{title} needs --reward_funcs, such as `accuracy`."
        if rewards and not (algorithm.needs_rewards or algorithm.accepts_rewards):
            yield f"{title} takes no --reward_funcs."
        for source in rewards:
            try:
                check_reward_name(source)
            except UserError as error:
                yield str(error)
    if "run" in groups:
        for name in groups["run"].callbacks or []:
            source, _, attribute = name.rpartition(":")
            if not (source and attribute.isidentifier()):
                yield f"--callbacks takes file.py:Class or module:Class, not {name!r}."


def _missing_packages(groups: Mapping[str, Any]) -> list[str]:
    missing: list[str] = []
    if "report" in groups:
        try:
            require_trackers_installed(groups["report"])
        except UserError as error:
            missing.append(str(error))
    if "rollout" in groups and groups["rollout"].rollout == "vllm" and find_spec("vllm") is None:
        missing.append("--rollout vllm needs vLLM. Install the extra, pip install '.[vllm]', or use --rollout torch.")
    return missing


def _listing(problems: Sequence[str]) -> UserError:
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        return UserError(distinct[0])
    return UserError("\n  - ".join([f"The settings have {len(distinct)} problems:", *distinct]))
