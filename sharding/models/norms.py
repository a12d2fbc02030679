"""RMSNorm as one kernel. transformers spells it out in eight, and keeps a float32 copy of its input for backward."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from sharding.models.layers import has_forward_of


def fuse_rms_norms(lm: Any) -> list[Any]:
    """Returns the modules for which `del module.forward` undoes it."""
    norms = [module for module in lm.modules() if has_forward_of(module, LlamaRMSNorm)]
    norms = [norm for norm in norms if "forward" not in vars(norm)]
    for norm in norms:
        norm.forward = MethodType(_forward, norm)
    return norms


def _forward(norm: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight.to(hidden_states.dtype)
    with torch.autocast(hidden_states.device.type, enabled=False):  # it would return float32
        return torch.nn.functional.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)
