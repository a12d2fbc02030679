"""From `--rollout` to a Rollout. Importing this module does not import torch."""

from __future__ import annotations

import logging
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rollout.interface import Rollout
from rollout.options import RolloutOptions
from sharding import UserError
from sharding.plugins import Registry

if TYPE_CHECKING:
    import torch

log = logging.getLogger("policy_zoo")

ROLLOUTS = Registry(
    flag="rollout",
    base="Rollout",
    base_options=RolloutOptions,
    built_in={
        "torch": "rollout.engines.torch.torch_rollout:TorchRollout",
        "vllm": "rollout.engines.vllm.colocated_rollout:ColocatedVllmRollout",
        "vllm-server": "rollout.engines.vllm.vllm_server:VllmServerRollout",
        "sglang-server": "rollout.engines.sglang.sglang_rollout:SglangServerRollout",
    },
)


def rollout_options_class(name: str) -> type[RolloutOptions]:
    """The options that the Rollout `name` takes: `RolloutOptions`, or a plug-in's subclass with flags of its own."""
    return ROLLOUTS.options_class(name)


def find_rollout(options: RolloutOptions, device: torch.device) -> type[Rollout]:
    """The class that `options.rollout` names, or that `auto` chooses for `device`."""
    name = options.rollout
    if name == "auto":
        name, reason = _choose(options, device)
        log.info("--rollout auto takes %s, as %s.", name, reason)
    rollout_class = ROLLOUTS.find(name)

    if options.vllm_server_base_url and name in ("torch", "vllm"):
        raise UserError(
            f"--rollout {name} uses no server. Drop --vllm_server_base_url, or use --rollout vllm-server or "
            "sglang-server."
        )
    for flag in ("vllm_engine_kwargs", "vllm_max_model_length"):
        if getattr(options, flag) and name in ("torch", "vllm-server", "sglang-server"):
            warnings.warn(f"--{flag} has no effect with --rollout {name}: it is for --rollout vllm.", stacklevel=4)
    return rollout_class


def _choose(options: RolloutOptions, device: torch.device) -> tuple[str, str]:
    """The name of a Rollout, and the reason for it."""
    if options.vllm_server_base_url:
        return "vllm-server", "--vllm_server_base_url is given"
    if device.type != "cuda":
        return "torch", "the run is on a CPU"
    if find_spec("vllm") is None:
        return "torch", "vLLM is not installed"
    return "vllm", "vLLM is installed and there is a GPU"
