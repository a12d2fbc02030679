"""Merging settings that come in layers, such as a file and then the command. A later layer wins, however it spells."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from algos.config.flag_schema import FlagSchema
from algos.config.translation import Translation, as_mapping, as_number, is_spelled, is_unset, shown
from algos.config.trl_flags import NO_EFFECT, RENAMED, TRANSLATED, TRL_ONLY_FLAGS
from algos.config.yaml_settings import ConfigFile
from algos.trainer.options import MAX_STEP_SAMPLES, OWN_BATCH_SIZE_FLAGS, TRL_BATCH_SIZE_FLAGS
from sharding import UserError

# The arguments of TRL's trainers. They are as good as our own names, so nothing is said about them.
_TRAINER_ARGUMENTS = {"train_dataset": "dataset_name", "processing_class": "tokenizer_name_or_path"}
_INIT_KWARGS_WITH_A_SETTING = {
    "torch_dtype": "dtype",
    "dtype": "dtype",
    "revision": "model_revision",
    "attn_implementation": "attn_implementation",
    "use_cache": "use_cache",
}

# Each line has the ways to say one thing. A layer that uses one of them drops the others from the layers before it.
_ALTERNATIVES: list[list[set[str]]] = [
    [{"prompts_per_step"}, {"completions_per_step"}, set(TRL_BATCH_SIZE_FLAGS)],
    [{"generation_batch_size"}, {"steps_per_generation"}],
    [{"warmup_steps"}, {"warmup_ratio"}],
    [{"dataset_name"}, {"datasets"}],
    [{"dataset_mixture"}, {"dataset_mixer"}],
    [{"eval_dataset"}, {"eval_fraction"}, {"test_split_size"}],
    [{"environment"}, {"environment_factory"}],
    [{"rollout"}, {"use_vllm"}],
    [{"vllm_server_base_url"}, {"vllm_server_host", "vllm_server_port"}],
    [{"sharding"}, {"fsdp"}],
]
# What else a setting drops from the layers before it.
_ALSO_DROPS = {
    "dataset_mixture": {"dataset_name", "datasets"},  # the other way round, the mixture still says what to hold out
    "dataset_mixer": {"dataset_name", "datasets"},
    "dtype": {"save_dtype"},
    "rollout": {"vllm_mode"},
    "sharding": {"fsdp_config"},
    "shuffle_dataset": {"train_sampling_strategy"},
    "fsdp": {"cpu_offload", "reshard_after_forward", "shard_group_size"},
    "parallelism_config": {"sequence_parallel_size", "shard_group_size"},
    "vllm_server_base_url": {"use_vllm", "vllm_mode"},
    "peft_config": {"use_peft"},
}
# These values ask for nothing, so they replace only the same setting. Released commands rely on that.
_NEUTRAL_VALUES = {
    "dtype": "float32",
    "eval_fraction": "0",
    "fsdp": "false",
    "test_split_size": "0",
    "use_vllm": "false",
    "warmup_ratio": "0",
}
# The flag for each of these fields of a `peft_config`, and for each of these keys of `generation_kwargs`.
_LORA_FLAGS = {
    **{name: f"lora_{name}" for name in ("r", "target_modules", "target_parameters", "modules_to_save")},
    **{name: name for name in ("lora_alpha", "lora_dropout", "use_dora", "use_rslora")},
}
_SAMPLING_FLAGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    **dict.fromkeys(("max_new_tokens", "max_tokens"), "max_completion_length"),
}
# A value of the first belongs to that of the second, and goes when a later layer changes the second.
_BELONGS_TO = {
    "model_revision": "model_name_or_path",
    "teacher_model_revision": "teacher_model_name_or_path",
    "lr_scheduler_kwargs": "lr_scheduler_type",
}


def layer_of_file(config: ConfigFile, schema: FlagSchema) -> dict[str, Any]:
    """The file's settings, without the flags of a plug-in that a later layer has replaced by another class."""
    values = {}
    for key, value in config.values.items():
        takes_text = schema.takes_text(key if schema.knows(key) else RENAMED.get(key))
        values[key] = config.as_text[key] if takes_text else value

    unknown = [key for key in values if not schema.knows(key) and key not in TRL_ONLY_FLAGS]
    if unknown:
        files_schema = FlagSchema(schema.algorithm, values)
        for key in filter(files_schema.knows, unknown):
            warnings.warn(f"The config's {key} has no effect, as it is for a plug-in that is not in use.", stacklevel=4)
            del values[key]
    return values


def merge(translation: Translation, layers: Sequence[Mapping[str, Any]]) -> None:
    """Put the settings of `layers` into `translation`, under their flags' own names."""
    values = translation.values
    old_names: dict[str, str] = {}
    for number, layer in enumerate(layers):
        named, renamed = _under_own_names(translation, layer)
        translation.users_values |= {name: named.pop(name) for name in translation.schema.users_flags & set(named)}
        with translation.collecting_problems():
            _lift_init_kwargs(named)
        translation.layer_of |= dict.fromkeys(named, number)
        _drop_what_belongs_to_overridden(translation, named)
        with translation.collecting_problems():
            _keep_steps_in_a_generation(translation, named)
        with suppress(UserError):  # a mapping that cannot be read is reported with its flag's other faults
            _override_between_mappings_and_flags(values, named)
        if is_spelled(values.get("use_vllm"), "true") and is_spelled(named.get("use_vllm"), "false"):
            values.pop("vllm_server_base_url", None)  # which alone would choose that server
        for name in _overridden_by(named):
            values.pop(name, None)
        values |= named
        old_names = {name: old for name, old in old_names.items() if name not in named} | renamed

    for name, old in old_names.items():
        if translation.schema.knows(name) and not is_unset(values.get(name)):
            translation.note(old, {name: values[name]})


def _drop_what_belongs_to_overridden(translation: Translation, layer: Mapping[str, Any]) -> None:
    values = translation.values
    for dependent, owner in _BELONGS_TO.items():
        is_replaced = owner in values and owner in layer and not _is_same(values[owner], layer[owner])
        if is_replaced and dependent not in layer and not is_unset(values.get(dependent)):
            value = values.pop(dependent)
            if value != "main":
                translation.ignore(f"{dependent} {shown(value)}", f"its {owner} is overridden")


def _keep_steps_in_a_generation(translation: Translation, layer: Mapping[str, Any]) -> None:
    """`steps_per_generation` counts TRL's micro-batches. Beside a step's size in our flags, it counts whole steps."""
    given = translation.values.get("steps_per_generation")
    accumulation = translation.values.get("gradient_accumulation_steps")
    has_own_size = any(not is_unset(layer.get(name)) for name in OWN_BATCH_SIZE_FLAGS)
    if not has_own_size or is_unset(given) or is_unset(accumulation) or "steps_per_generation" in layer:
        return
    microbatches = as_number("steps_per_generation", given, 1, MAX_STEP_SAMPLES)
    steps = math.ceil(microbatches / as_number("gradient_accumulation_steps", accumulation, 1, MAX_STEP_SAMPLES))
    translation.values["steps_per_generation"] = steps
    source = f"steps_per_generation {given} with gradient_accumulation_steps {accumulation}"
    translation.note(source, {"steps_per_generation": steps}, "in optimizer steps, as their size is overridden")


def _override_between_mappings_and_flags(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    """Within one layer the LoRA flags win over `peft_config`, and `generation_kwargs` over the sampling flags."""
    for field in as_mapping("peft_config", layer.get("peft_config")).keys() & _LORA_FLAGS.keys():
        values.pop(_LORA_FLAGS[field], None)
    kwargs = as_mapping("generation_kwargs", values.get("generation_kwargs"))
    if kwargs:
        values["generation_kwargs"] = {key: kwargs[key] for key in kwargs if _SAMPLING_FLAGS.get(key) not in layer}


def _overridden_by(layer: Mapping[str, Any]) -> set[str]:
    neutral = {name for name, spelling in _NEUTRAL_VALUES.items() if is_spelled(layer.get(name), spelling)}
    given = {name for name, value in layer.items() if not is_unset(value)} - neutral
    overridden = {other for name in given for other in _ALSO_DROPS.get(name, ())}
    for ways in _ALTERNATIVES:
        if any(way & given for way in ways):
            overridden.update(*(way for way in ways if not way & given))
    return overridden


def _under_own_names(translation: Translation, layer: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The known settings of `layer`, and the older name of each that was given under one."""
    schema = translation.schema
    named: dict[str, Any] = {}
    old_names = {}
    for key, value in layer.items():
        name = schema.name_of(key)
        if not schema.knows(name) and name in RENAMED:
            old_names[RENAMED[name]] = name
            name = RENAMED[name]
        elif not schema.knows(name):
            name = _TRAINER_ARGUMENTS.get(name, name)

        if not schema.knows(name) and name not in TRL_ONLY_FLAGS:
            translation.problems.append(schema.describe_unknown(key, {*TRANSLATED, *NO_EFFECT, *_TRAINER_ARGUMENTS}))
        elif named.get(name) is None:
            named[name] = value
        elif value is not None and not _is_same(named[name], value):
            translation.problems.append(f"{name} is given twice, under two names. Drop one.")
    return named, old_names


def _lift_init_kwargs(layer: dict[str, Any]) -> None:
    """In Python, TRL takes these inside `model_init_kwargs`, where they win over the settings of their own."""
    if "model_init_kwargs" not in layer:
        return
    kwargs = as_mapping("model_init_kwargs", layer.pop("model_init_kwargs"))
    for key, name in _INIT_KWARGS_WITH_A_SETTING.items():
        value = kwargs.pop(key, None)
        if value is not None:
            layer[name] = value
    layer["model_init_kwargs"] = kwargs or None


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, str | int | float) and str(first) == str(second))
