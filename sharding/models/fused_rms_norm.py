"""RMSNorm as one kernel. transformers computes it in eight, and keeps a float32 copy of its input for backward."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from sharding.models.forward_patch import ForwardPatch, is_patched, patched_forward
from sharding.models.layers import has_forward_of


def fuse_rms_norms(lm: Any) -> list[ForwardPatch]:
    """Patch each norm in `lm` that computes what Llama's does to use torch's fused kernel, and return the patches."""
    norms = [module for module in lm.modules() if has_forward_of(module, LlamaRMSNorm) and not is_patched(module)]
    return [patched_forward(norm, MethodType(_fused_forward, norm)) for norm in norms]


def _fused_forward(norm: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight.to(hidden_states.dtype)
    with torch.autocast(hidden_states.device.type, enabled=False):  # under autocast, rms_norm would return float32
        return torch.nn.functional.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)
