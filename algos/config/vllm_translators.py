"""Turning TRL's choice of vLLM into `--rollout` and its flags."""

from __future__ import annotations

import re
from typing import Any

from algos.config.translation import (
    Translation,
    as_mapping,
    as_number,
    as_switch,
    is_spelled,
    is_unset,
    shown,
    switch_of,
)
from sharding import UserError

_COLOCATED_FLAGS = (
    "vllm_tensor_parallel_size",
    "vllm_gpu_memory_utilization",
    "vllm_enable_sleep_mode",
    "vllm_max_model_length",
    "vllm_engine_kwargs",
)


def translate_use_vllm(translation: Translation) -> None:
    """`use_vllm`, with `vllm_mode` and the server's address."""
    use_vllm = translation.take("use_vllm")
    mode = translation.take("vllm_mode")
    address = {name: translation.take(name) for name in ("vllm_server_host", "vllm_server_port")}
    address = {name: value for name, value in address.items() if value is not None}
    if mode not in (None, "colocate", "server"):
        raise UserError(f"--vllm_mode must be one of colocate, server, not {shown(mode)!r}.")

    uses_vllm = use_vllm is not None and as_switch("use_vllm", use_vllm)
    has_url = not is_unset(translation.values.get("vllm_server_base_url"))
    if use_vllm is not None and translation.values.get("rollout") == "auto":  # as a config.yaml has it
        del translation.values["rollout"]
    if uses_vllm:
        # Without a mode, an address shows that the recipe is from when TRL's default was a server.
        is_server = mode == "server" or (mode is None and bool(address or has_url))
        source = "use_vllm true" + (f", vllm_mode {mode}" if mode else "")
        translation.translate(source, {"rollout": "vllm-server" if is_server else "vllm"})
    elif use_vllm is not None and has_url and not (mode or address):  # as in the first release
        translation.ignore("use_vllm false", "--vllm_server_base_url is given too")
        return
    elif use_vllm is not None:
        translation.translate("use_vllm false", {"rollout": "torch"})
    if mode and not uses_vllm:
        translation.ignore(f"vllm_mode {mode}", "as in TRL, it needs use_vllm")

    source = ", ".join(f"{name} {shown(value)}" for name, value in address.items())
    if translation.values.get("rollout") in ("vllm-server", "sglang-server"):
        if address or (uses_vllm and not has_url):
            url = _server_url(address.get("vllm_server_host"), address.get("vllm_server_port"))
            translation.translate(source or "TRL's default server", {"vllm_server_base_url": url})
        return
    if address:
        translation.ignore(source, "as in TRL, it needs use_vllm and vllm_mode server")
    if has_url and use_vllm is not None:
        del translation.values["vllm_server_base_url"]
        translation.ignore("vllm_server_base_url", "as in TRL, it needs use_vllm and vllm_mode server")


def choose_planned_rollout(translation: Translation) -> None:
    """A plan for GPUs elsewhere cannot see whether vLLM is installed there, so its flags stand for that."""
    values = translation.values
    describes_gpus = not (is_unset(values.get("num_gpus")) and is_unset(values.get("gpu_memory")))
    is_open = values.get("rollout", "auto") == "auto" and is_unset(values.get("vllm_server_base_url"))
    if not (switch_of(values.get("check")) and describes_gpus and is_open and translation.schema.may_sample):
        return
    given = [name for name in _COLOCATED_FLAGS if not is_unset(values.get(name))]
    if "rollout" in values:  # as in a config.yaml, which has every default
        given = [name for name in given if not is_spelled(values[name], shown(translation.schema.default_of(name)))]
    if given:
        values["rollout"] = "vllm"
        translation.note(f"{given[0]} {shown(values[given[0]])}", {"rollout": "vllm"}, "in a plan for other GPUs")


def _server_url(host: Any, port: Any) -> str:
    number = 8000 if port is None else as_number("vllm_server_port", port, 1, 65535)
    if number != int(number):
        raise UserError(f"--vllm_server_port must be a whole number, not {shown(port)!r}.")
    name = "127.0.0.1" if host in (None, "0.0.0.0") else str(host).strip("[]")  # TRL's default means this machine
    is_ipv6 = re.fullmatch(r"[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,}", name)
    if not (is_ipv6 or re.fullmatch(r"[\w.-]+", name)) or isinstance(host, bool):
        raise UserError("--vllm_server_host takes only a host's name or address. A URL is --vllm_server_base_url.")
    return f"http://[{name}]:{int(number)}" if is_ipv6 else f"http://{name}:{int(number)}"


def translate_model_impl(translation: Translation) -> None:
    """`vllm_model_impl`, which is an argument of vLLM's engine."""
    implementation = translation.take("vllm_model_impl")
    if implementation in (None, "vllm"):
        return
    kwargs = {"model_impl": implementation} | as_mapping(
        "vllm_engine_kwargs", translation.values.get("vllm_engine_kwargs")
    )
    translation.values["vllm_engine_kwargs"] = kwargs
    flags = {"vllm_engine_kwargs": {"model_impl": kwargs["model_impl"]}}
    translation.note(f"vllm_model_impl {shown(implementation)}", flags)
