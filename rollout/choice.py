"""From `--rollout` to a Rollout."""

from __future__ import annotations

import logging
import warnings
from importlib.util import find_spec

import torch

from rollout.base import Rollout
from rollout.options import Options
from sharding import UserError
from sharding.plugins import find_class

log = logging.getLogger("policy_zoo")

_BUILT_IN = {
    "torch": "rollout.builtin.engine:TorchRollout",
    "vllm": "rollout.vllm.colocated:Colocated",
    "vllm-server": "rollout.vllm.server:Server",
}


def find_rollout(name: str, options: Options, device: torch.device) -> type[Rollout]:
    if name == "auto":
        name, reason = _choose(options, device)
        log.info("--rollout auto takes %s, as %s.", name, reason)
    kind = find_class("rollout", name, Rollout, _BUILT_IN)
    if options.max_staleness and not kind.remote:
        raise UserError(
            f"--rollout {name} cannot sample while the policy trains. Drop --max_staleness, or use a server."
        )
    if options.vllm_server_base_url and name in ("torch", "vllm"):
        raise UserError(f"--rollout {name} uses no server. Drop --vllm_server_base_url, or use --rollout vllm-server.")
    for flag in ("vllm_engine_kwargs", "vllm_max_model_length"):
        if getattr(options, flag) and name in ("torch", "vllm-server"):
            warnings.warn(f"--{flag} has no effect with --rollout {name}: it is for --rollout vllm.", stacklevel=4)
    return kind


def _choose(options: Options, device: torch.device) -> tuple[str, str]:
    if options.vllm_server_base_url:
        return "vllm-server", "--vllm_server_base_url is given"
    if device.type != "cuda":
        return "torch", "the run is on a CPU"
    if find_spec("vllm") is None:
        return "torch", "vLLM is not installed"
    return "vllm", "vLLM is installed and there is a GPU"
