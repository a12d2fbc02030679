"""Turning the settings in trl_flags.py into our flags: one function for each family of them."""

from __future__ import annotations

import os
import re
from typing import Any

from algos.config.translation import Translation, as_mapping, as_number, as_switch, is_unset, shown, switch_of
from algos.config.trl_flags import NO_EFFECT, REFUSED, TRANSLATED, Ruling
from algos.data.recipe_mixtures import MIXTURE_KEYS, translate_mixture
from rewards import OPEN_R1_PARAMETERS
from sharding import UserError, launched_ranks

_DTYPES = ("float32", "bfloat16", "float16")
_FSDP_OPTIONS = (
    "full_shard",
    "shard_grad_op",
    "no_shard",
    "hybrid_shard",
    "hybrid_shard_zero2",
    "offload",
    "auto_wrap",
)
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
    if _is_harmless(value, ruling):
        return
    if name in REFUSED:
        translation.problems.append(f"TRL's --{name} is not a setting here. {ruling.reason}")
    elif ruling.reason:
        translation.ignore(f"{name} {shown(value)}", ruling.reason)
    else:
        translation.ignored.append(name)


def _is_harmless(value: Any, ruling: Ruling) -> bool:
    if ruling.harmless_value in ("true", "false"):
        return switch_of(value) is switch_of(ruling.harmless_value)
    return str(value).lower().removesuffix(".0") == ruling.harmless_value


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


def _vllm(translation: Translation) -> None:
    use_vllm = translation.take("use_vllm")
    mode = translation.take("vllm_mode")
    address = {name: translation.take(name) for name in ("vllm_server_host", "vllm_server_port")}
    address = {name: value for name, value in address.items() if value is not None}
    if mode not in (None, "colocate", "server"):
        raise UserError(f"--vllm_mode must be one of colocate, server, not {shown(mode)!r}.")

    uses_vllm = use_vllm is not None and as_switch("use_vllm", use_vllm)
    has_url = not is_unset(translation.values.get("vllm_server_base_url"))
    if uses_vllm:
        # Without a mode, an address shows that the recipe is from when TRL's default was a server.
        is_server = mode == "server" or (mode is None and bool(address or has_url))
        source = "use_vllm true" + (f", vllm_mode {mode}" if mode else "")
        translation.translate(source, {"rollout": "vllm-server" if is_server else "vllm"})
    elif use_vllm is not None:
        translation.translate("use_vllm false", {"rollout": "torch"})
    if mode and not uses_vllm:
        translation.ignore(f"vllm_mode {mode}", "as in TRL, it needs use_vllm")

    source = ", ".join(f"{name} {shown(value)}" for name, value in address.items())
    if translation.values.get("rollout") == "vllm-server":
        if address or (uses_vllm and not has_url):
            url = _server_url(address.get("vllm_server_host"), address.get("vllm_server_port"))
            translation.translate(source or "TRL's default server", {"vllm_server_base_url": url})
        return
    if address:
        translation.ignore(source, "as in TRL, it needs use_vllm and vllm_mode server")
    if has_url and use_vllm is not None:
        del translation.values["vllm_server_base_url"]
        translation.ignore("vllm_server_base_url", "as in TRL, it needs use_vllm and vllm_mode server")


def _server_url(host: Any, port: Any) -> str:
    number = 8000 if port is None else as_number("vllm_server_port", port, 1, 65535)
    if number != int(number):
        raise UserError(f"--vllm_server_port must be a whole number, not {shown(port)!r}.")
    name = "127.0.0.1" if host in (None, "0.0.0.0") else str(host).strip("[]")  # TRL's default means this machine
    is_ipv6 = re.fullmatch(r"[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}", name)
    if not (is_ipv6 or re.fullmatch(r"[\w.-]+", name)) or isinstance(host, bool):
        raise UserError("--vllm_server_host takes only a host's name or address. A URL is --vllm_server_base_url.")
    return f"http://[{name}]:{int(number)}" if is_ipv6 else f"http://{name}:{int(number)}"


def _vllm_model_impl(translation: Translation) -> None:
    implementation = translation.take("vllm_model_impl")
    if implementation in (None, "vllm"):
        return
    kwargs = {"model_impl": implementation} | as_mapping(
        "vllm_engine_kwargs", translation.values.get("vllm_engine_kwargs")
    )
    translation.values["vllm_engine_kwargs"] = kwargs
    flags = {"vllm_engine_kwargs": {"model_impl": kwargs["model_impl"]}}
    translation.note(f"vllm_model_impl {shown(implementation)}", flags)


def _fsdp(translation: Translation) -> None:
    given = translation.take("fsdp")
    config = as_mapping("fsdp_config", translation.take("fsdp_config"))
    if given is None or switch_of(given) is False:
        if config:
            translation.ignore("fsdp_config", "as in transformers, it needs fsdp")
        return
    words = given if isinstance(given, list) else str(given).split()
    options = [] if switch_of(given) else [getattr(word, "value", word) for word in words]
    for option in options:
        if option not in _FSDP_OPTIONS:
            raise UserError(f"--fsdp takes true or any of {', '.join(_FSDP_OPTIONS)}, not {shown(option)!r}.")

    config = {str(key).removeprefix("fsdp_"): value for key, value in config.items()}
    if switch_of(config.get("xla")) or config.get("ignored_modules"):
        raise UserError("`xla` and `ignored_modules` are not supported. Drop them from --fsdp_config.")
    options.append(str(config.get("reshard_after_forward", config.get("sharding_strategy"))).lower())
    flags: dict[str, Any] = {"sharding": "ddp" if "no_shard" in options else "fsdp2"}
    if {"shard_grad_op", "hybrid_shard_zero2", "false"} & set(options):
        flags["reshard_after_forward"] = False
    if {"hybrid_shard", "hybrid_shard_zero2"} & set(options):  # within each node
        flags["shard_group_size"] = int(os.environ.get("LOCAL_WORLD_SIZE", launched_ranks()))
    if "offload" in options or switch_of(config.get("cpu_offload", config.get("offload_params"))):
        flags["cpu_offload"] = True
    if switch_of(config.get("activation_checkpointing")):
        flags["gradient_checkpointing"] = True
    translation.translate(f"fsdp {shown(given)}", flags, "each decoder layer is a unit")


def _accelerator_config(translation: Translation) -> None:
    """Its other keys say how a DataLoader hands batches to the ranks."""
    config = as_mapping("accelerator_config", translation.take("accelerator_config"))
    batch_size = translation.values.get("per_device_train_batch_size")
    if not (switch_of(config.get("split_batches")) and batch_size):
        return
    share = as_number("per_device_train_batch_size", batch_size, 1, 2**20) / launched_ranks()
    if not share.is_integer():
        raise UserError("With split_batches, --per_device_train_batch_size has to be a multiple of the ranks.")
    translation.values["per_device_train_batch_size"] = int(share)
    translation.note("accelerator_config's split_batches", {"per_device_train_batch_size": int(share)})


def _train_sampling_strategy(translation: Translation) -> None:
    strategy = translation.take("train_sampling_strategy")
    source = f"train_sampling_strategy {shown(strategy)}"
    if strategy == "sequential":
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
        loss_types = _as_list(translation.value_of("loss_type"))
        if not translation.schema.knows("loss_weights"):
            raise UserError(f"--{name} is for a loss on pairs. Drop it.")
        if name == "cpo_alpha" and loss_types != ["simpo"]:
            raise UserError("Of the losses of TRL's CPO trainer there is only SimPO. Give --loss_type simpo.")
        weights = _as_list(translation.values.get("loss_weights")) or [1.0] * len(loss_types)
        flags = {"loss_type": [*loss_types, "sft"], "loss_weights": [*weights, weight]}
        translation.values |= flags
        translation.note(f"{name} {given}", flags)


def _mixture(translation: Translation) -> None:
    keys = [key for key in MIXTURE_KEYS if key in translation.values and not translation.schema.knows(key)]
    if not keys:
        return
    layer_of = translation.layer_of
    mixtures_layer = min(layer_of[key] for key in keys)
    is_overridden = max(layer_of.get("dataset_name", -1), layer_of.get("datasets", -1)) > mixtures_layer
    translation.values, notes = translate_mixture(translation.values, dataset_overrides=is_overridden)
    translation.notes += notes


def _reward_model(translation: Translation) -> None:
    model = translation.take("reward_model_name_or_path")
    if model is not None:
        rewards = [model, *_as_list(translation.values.get("reward_funcs"))]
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
    rewards = _as_list(translation.values.get("reward_funcs"))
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
    names = _as_list(translation.values.get("callbacks"))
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


def _as_list(value: Any) -> list[Any]:
    if is_unset(value):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


_TRANSLATORS = (
    _defaults_spelled_otherwise,
    _commas_between_modules,
    _dtype,
    _warmup_ratio,
    _vllm,
    _vllm_model_impl,
    _fsdp,
    _accelerator_config,
    _train_sampling_strategy,
    _weight_of_the_chosen_answers,
    _mixture,
    _reward_model,
    _optim_args,
    _dataset_kwargs,
    _open_r1_reward_parameters,
    _open_r1_callbacks,
    _environment,
)
