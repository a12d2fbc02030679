"""The settings in a call of `train`: a file, one of TRL's config objects, the algorithm's own flags, and keywords."""

from __future__ import annotations

import inspect
import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from algos.base.algorithm import Algorithm
from algos.config.flag_schema import FlagSchema
from algos.config.overrides import layer_of_file
from algos.config.resolution import resolve
from algos.config.translation import is_unset
from algos.config.yaml_settings import ConfigFile, read_config
from sharding import Flag, UserError

# A config object cannot say whether it was given a value that equals its default. These then keep our default.
_OUR_DEFAULT_STAYS = {
    *("eval_strategy", "eval_on_start", "log_completions", "project", "remove_unused_columns"),
    *("gradient_accumulation_steps", "lora_r", "lora_alpha", "lora_dropout"),
    "dataloader_drop_last",  # ours drops what TRL's sampler does
    "shuffle_dataset",  # where that is false in TRL, its sampler shuffles all the same
    "vllm_importance_sampling_mode",  # ours is TRL's, but for stale samples
}
# What transformers puts in the place of a default, when it makes the object.
_FILLED_IN = {"output_dir": "trainer_output", "dataloader_pin_memory": False, "pad_to_multiple_of": None}


def read_call(algorithm: Algorithm, config: Any, args: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that the arguments of `train` give, under our names."""
    own_flags = Flag.of_fields(type(algorithm))
    own_names = {flag.name for flag in own_flags}
    keywords = dict(keywords)
    if "config" in own_names and config is not None:  # an algorithm may have a flag of either name
        keywords["config"] = config
        config = None
    if "args" in own_names and args is not None:
        keywords["args"] = args
        args = None

    if not isinstance(config, str | os.PathLike | None):
        raise UserError(f"`config` takes the path of a YAML file. Give a {type(config).__name__} as `args`.")
    file = ConfigFile({}, {}) if config is None else read_config(config, type(algorithm))
    given, at_default = _read_args(args)
    schema = FlagSchema(type(algorithm), file.values | given | keywords)
    defaults = _defaults_to_keep(at_default, given, schema)
    layers = [layer_of_file(file, schema), given]
    set_in_algorithm = {
        flag.name: getattr(algorithm, flag.name)
        for flag in own_flags
        if any(flag.name in layer for layer in [defaults, *layers]) and getattr(algorithm, flag.name) != flag.default
    }
    return resolve(algorithm, schema, [*layers, set_in_algorithm, keywords], trls_defaults=defaults)


def _read_args(args: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that `args` was given, and those that it has at TRL's default."""
    if args is None or isinstance(args, Mapping | Namespace):
        values = dict(vars(args) if isinstance(args, Namespace) else args or {})
        not_meant = _not_meant(values)
        given = {name: value for name, value in values.items() if name not in not_meant}
        return _with_one_generation_size(given, values), {}
    if not is_dataclass(args) or isinstance(args, type):
        raise UserError(f"`args` takes one of TRL's config objects or a dict, not {args!r}. A file is `config`.")

    values = {item.name: getattr(args, item.name) for item in fields(args) if item.init}
    values = {name: value.value if isinstance(value, Enum) else value for name, value in values.items()}
    defaults = _trls_defaults(type(args))
    at_default = {name: value for name, value in values.items() if _is_default(name, value, defaults)}
    given = {name: value for name, value in values.items() if name not in at_default}
    return _with_one_generation_size(given, values), at_default


def _not_meant(values: Mapping[str, Any]) -> set[str]:
    """If `values` are a config object's `to_dict()`, the names of those that would not mean what the object does."""
    # It hides each setting whose name ends in `token`, even if that is None.
    names = {name for name, value in values.items() if isinstance(value, str) and value == f"<{str(name).upper()}>"}
    if "hub_token" not in names:
        return set()
    if values.get("dataloader_drop_last") is False:
        names.add("dataloader_drop_last")
    if values.get("shuffle_dataset") is False and "max_completion_length" not in values:
        names.add("shuffle_dataset")  # only the trainers that sample tell their sampler of it
    return names


def _trls_defaults(config_class: type) -> dict[str, Any]:
    """The defaults that the libraries declare. One that the user's subclass declares counts as given."""
    defaults = {}
    for item in fields(config_class):
        owner = next(base for base in config_class.__mro__ if item.name in inspect.get_annotations(base))
        if owner.__module__.partition(".")[0] in ("trl", "transformers"):
            defaults[item.name] = item.default_factory() if callable(item.default_factory) else item.default
    return defaults


def _is_default(name: str, value: Any, defaults: Mapping[str, Any]) -> bool:
    if name not in defaults:
        return False
    if name in _FILLED_IN and value == _FILLED_IN[name]:
        return True
    return value == defaults[name] or (is_unset(value) and is_unset(defaults[name]))


def _with_one_generation_size(given: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """TRL refuses both of these, and then fills in both: by default, so that each step samples its own batch."""
    if not (values.get("generation_batch_size") and values.get("steps_per_generation")):
        return given
    derived = {"generation_batch_size"}
    if values["steps_per_generation"] == values.get("gradient_accumulation_steps"):
        derived.add("steps_per_generation")
    return {name: value for name, value in given.items() if name not in derived}


def _defaults_to_keep(at_default: Mapping[str, Any], given: Mapping[str, Any], schema: FlagSchema) -> dict[str, Any]:
    """Those of TRL's defaults that are not ours, so that the object means here what it means there."""
    kept = {
        name: value
        for name, value in at_default.items()
        if schema.knows(name) and not is_unset(value) and value != schema.default_of(schema.name_of(name))
    }
    if "use_vllm" in at_default:
        kept["use_vllm"] = at_default["use_vllm"]
    if "use_vllm" in given and "vllm_mode" in at_default:
        kept["vllm_mode"] = at_default["vllm_mode"]
    staying = {*_OUR_DEFAULT_STAYS, *_FILLED_IN, *schema.users_flags}
    return {name: value for name, value in kept.items() if name not in staying}
