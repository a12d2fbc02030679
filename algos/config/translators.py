"""Turning the settings in trl_flags.py into our flags: one function for each family of them."""

from __future__ import annotations

import os
import re
from typing import Any

from algos.config.data_translators import translate_data
from algos.config.layout_translators import translate_accelerator_config, translate_fsdp, translate_parallelism_config
from algos.config.translation import Translation, as_list, as_mapping, as_number, is_spelled, is_unset, shown, switch_of
from algos.config.trl_flags import NO_EFFECT, REFUSED, TRANSLATED
from algos.config.vllm_translators import choose_planned_rollout, translate_model_impl, translate_use_vllm
from rewards import OPEN_R1_PARAMETERS
from sharding import UserError

_DTYPES = ("float32", "bfloat16", "float16")
# TRL takes None for these, where we take only the value that it stands for.
_NONE_IS_THE_DEFAULT = ("min_p", "top_k", "disable_tqdm", "remove_unused_columns", "router_aux_loss_coef")
_ALL_BUT_NOTHING = 1 - 1e-10  # a share of the run that rounds up to all of it, as 1 would be one step


def translate(translation: Translation) -> None:
    """Leave only flags of the run in `translation.values`."""
    for translator in _TRANSLATORS:
        with translation.collecting_problems():
            translator(translation)
    for name in [name for name in translation.values if not translation.schema.knows(name)]:
        _ignore_or_refuse(translation, name, translation.take(name))


def _ignore_or_refuse(translation: Translation, name: str, value: Any) -> None:
    if value is None or name in TRANSLATED:  # which is left over only if its translator has found a problem
        return
    ruling = REFUSED.get(name) or NO_EFFECT[name]
    if is_spelled(value, ruling.harmless_value):
        return
    if name in REFUSED:
        translation.problems.append(f"TRL's --{name} is not a setting here. {ruling.reason}")
    elif ruling.reason:
        translation.ignore(f"{name} {shown(value)}", ruling.reason)
    else:
        translation.ignored.append(name)


def _defaults_spelled_otherwise(translation: Translation) -> None:
    values = translation.values
    for name in _NONE_IS_THE_DEFAULT:
        if name in values and is_unset(values[name]) and translation.schema.default_of(name) is not None:
            del values[name]
    if str(values.get("top_k")) == "-1":
        values["top_k"] = 0
        translation.note("top_k -1", {"top_k": 0})


def _commas_between_modules(translation: Translation) -> None:
    """Some published commands write the list as Python does. A name has no comma, but a regular expression may."""
    for name in ("lora_target_modules", "lora_modules_to_save"):
        given = translation.values.get(name)
        text = " ".join(map(str, given)) if isinstance(given, list) else given
        if isinstance(text, str) and "," in text and re.fullmatch(r"[\w., -]+", text):
            translation.values[name] = text.replace(",", " ").split()
            translation.note(f"{name} {shown(text)}", {name: translation.values[name]})


def _dtype(translation: Translation) -> None:
    given = translation.take("dtype")
    dtype = str(given).removeprefix("torch.")
    if given is None or dtype == "float32":
        return
    if dtype == "auto":
        translation.ignore("dtype auto", "the weights train in float32, and --save_dtype sets the final model's type")
    elif dtype not in _DTYPES:
        raise UserError(f"--dtype must be one of auto, {', '.join(_DTYPES)}, not {shown(given)!r}.")
    elif translation.schema.algorithm.trains:
        flags = {"save_dtype": dtype} | ({"bf16": True} if dtype == "bfloat16" else {})
        translation.translate(f"dtype {dtype}", flags, "the weights train in float32")
    elif dtype == "bfloat16":
        translation.translate(f"dtype {dtype}", {"bf16": True})
    else:
        translation.ignore(f"dtype {dtype}", "a model computes in float32, or with --bf16 in bf16")


def _warmup_ratio(translation: Translation) -> None:
    given = translation.take("warmup_ratio")
    ratio = 0.0 if given is None else as_number("warmup_ratio", given, 0, 1)
    if not ratio:
        return
    source = f"warmup_ratio {given}"
    if translation.value_of("lr_scheduler_type") == "constant":
        translation.ignore(source, "as in transformers, the constant schedule has no warm-up")
        return
    if str(translation.values.get("warmup_steps")) in ("0", "0.0"):  # transformers' way to leave it to the ratio
        del translation.values["warmup_steps"]
    translation.translate(source, {"warmup_steps": min(ratio, _ALL_BUT_NOTHING)}, "a share of the run")


def _train_sampling_strategy(translation: Translation) -> None:
    strategy = translation.take("train_sampling_strategy")
    source = f"train_sampling_strategy {shown(strategy)}"
    if strategy == "sequential" and translation.schema.knows("desirable_weight"):
        translation.ignore(source, "TRL shuffles labelled rows before it takes them in order")
    elif strategy == "sequential" and translation.schema.may_sample:
        translation.ignore(source, "as in TRL, shuffle_dataset sets the order of prompts")
    elif strategy == "sequential":
        translation.values["shuffle_dataset"] = False
        translation.note(source, {"shuffle_dataset": False})
    elif strategy in ("group_by_length", "batch_rebalance"):
        translation.ignore(source, "rows come in a random order, and each step is then balanced over the ranks")
    elif strategy not in (None, "random"):
        raise UserError(
            f"--train_sampling_strategy must be one of random, sequential, group_by_length, batch_rebalance, "
            f"not {shown(strategy)!r}."
        )


def _weight_of_the_chosen_answers(translation: Translation) -> None:
    """Both settings add the chosen answers' negative log-likelihood to a loss on pairs."""
    for name in ("cpo_alpha", "rpo_alpha"):
        given = translation.take(name)
        weight = 0.0 if given is None else as_number(name, given, 0, 10**6)
        if not weight:
            continue
        loss_types = as_list(translation.value_of("loss_type"))
        if not translation.schema.knows("loss_weights"):
            raise UserError(f"--{name} is for a loss on pairs. Drop it.")
        if name == "cpo_alpha" and loss_types != ["simpo"]:
            raise UserError("Of the losses of TRL's CPO trainer there is only SimPO. Give --loss_type simpo.")
        weights = as_list(translation.values.get("loss_weights")) or [1.0] * len(loss_types)
        flags = {"loss_type": [*loss_types, "sft"], "loss_weights": [*weights, weight]}
        translation.values |= flags
        translation.note(f"{name} {given}", flags)


def _metric_for_best_model(translation: Translation) -> None:
    """transformers takes the held-out loss. That of a loss on samples does not say which model is best."""
    values = translation.values
    has_no_metric = switch_of(values.get("load_best_model_at_end")) and is_unset(values.get("metric_for_best_model"))
    if has_no_metric and not translation.schema.may_sample:
        values["metric_for_best_model"] = "loss"
        translation.note("load_best_model_at_end", {"metric_for_best_model": "loss"}, "as in transformers")


def _flags_that_change_nothing(translation: Translation) -> None:
    """Their classes would warn of them, each outside the block."""
    values = translation.values
    if switch_of(values.get("packing")):
        values["packing"] = False
        advice = "For as many tokens in a step as TRL has, raise --prompts_per_step"
        translation.ignore("packing", f"rows are always packed, and a step's size counts rows, not packs. {advice}")
    if not is_unset(values.get("lora_dropout")):
        given = values["lora_dropout"]
        values["lora_dropout"] = 0.0  # which still overrides that of a peft_config
        if as_number("lora_dropout", given, 0, 1):
            translation.ignore(f"lora_dropout {given}", "dropout stays off")


def _reward_model(translation: Translation) -> None:
    model = translation.take("reward_model_name_or_path")
    if model is not None:
        rewards = [model, *as_list(translation.values.get("reward_funcs"))]
        translation.values["reward_funcs"] = rewards
        translation.note("reward_model_name_or_path", {"reward_funcs": rewards})


def _optim_args(translation: Translation) -> None:
    if translation.value_of("optim") != "sgd" and translation.take("optim_args") is not None:
        translation.ignore("optim_args", "AdamW reads none, as in transformers")


def _dataset_kwargs(translation: Translation) -> None:
    """With all of its switches off, as older recipes have them, it asks for nothing."""
    if "dataset_kwargs" in translation.values and not translation.schema.knows("dataset_kwargs"):
        switches = as_mapping("dataset_kwargs", translation.values["dataset_kwargs"])
        if switches and not any(switches.values()):
            del translation.values["dataset_kwargs"]
            translation.ignore(f"dataset_kwargs {shown(switches)}", "special tokens come from the chat template")


def _open_r1_reward_parameters(translation: Translation) -> None:
    rewards = as_list(translation.values.get("reward_funcs"))
    for name, reward in OPEN_R1_PARAMETERS.items():
        given = translation.take(name)
        if given is None:
            continue
        if reward not in rewards:
            translation.ignore(name, f"{reward} is not among the rewards")
            continue
        number = as_number(name, given, -(10**12), 10**12)
        parameter = {name: int(number) if number.is_integer() else number}
        kwargs = parameter | as_mapping("reward_kwargs", translation.values.get("reward_kwargs"))
        is_later = translation.layer_of[name] > translation.layer_of.get("reward_kwargs", -1)
        translation.values["reward_kwargs"] = kwargs = kwargs | parameter if is_later else kwargs
        translation.note(f"{name} {given}", {"reward_kwargs": {name: kwargs[name]}})


def _open_r1_callbacks(translation: Translation) -> None:
    names = as_list(translation.values.get("callbacks"))
    if "push_to_hub_revision" in names:
        translation.values["callbacks"] = [name for name in names if name != "push_to_hub_revision"] or None
        translation.ignore("The callback push_to_hub_revision", "checkpoints are not sent to the Hub")


def _environment(translation: Translation) -> None:
    """The values may be secrets, so only the names are shown."""
    given = translation.take("env")
    if given is None:
        return
    is_mapping = isinstance(given, dict) and all(str(name).isidentifier() for name in given)
    if not is_mapping or any("\0" in str(value) for value in given.values()):
        raise UserError("`env` must map the names of environment variables to their values, in a --config file.")
    os.environ.update({str(name): str(value) for name, value in given.items()})
    translation.notes.append(f"env sets {', '.join(map(str, given))}")


_TRANSLATORS = (
    _defaults_spelled_otherwise,
    _commas_between_modules,
    _dtype,
    _warmup_ratio,
    translate_use_vllm,
    translate_model_impl,
    choose_planned_rollout,
    translate_fsdp,
    translate_parallelism_config,
    translate_accelerator_config,
    _train_sampling_strategy,
    _weight_of_the_chosen_answers,
    translate_data,
    _metric_for_best_model,
    _flags_that_change_nothing,
    _reward_model,
    _optim_args,
    _dataset_kwargs,
    _open_r1_reward_parameters,
    _open_r1_callbacks,
    _environment,
)
