"""What a device can do and has used, and what a model asks of it: for the `perf/` metrics."""

from __future__ import annotations

import resource
import sys
import time
from functools import cache

import torch

from sharding.cpu.onednn_linear import matmul, onednn_is_faster
from sharding.models.prepared_model import PreparedModel
from sharding.models.qlora import layers_in_4bit


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of `device` in the best of a few square matmuls in `dtype`."""
    generator = torch.Generator(device).manual_seed(0)  # the run's own random numbers stay as they are
    onednn = device.type == "cpu" and dtype == torch.float32 and onednn_is_faster()
    best = 0.0
    for size in (128, 256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            matmul(matrix, matrix, onednn)[0, 0].item()
            seconds.append(time.perf_counter() - started)
        best = max(best, 2 * size**3 / min(seconds))
        if min(seconds) > 0.005:  # larger sizes would only make this slow
            break
    return best


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on `device`: the allocator's on a GPU, and resident ones on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def flop_per_token(model: PreparedModel) -> tuple[float, float]:
    """The FLOP in the linear layers of `model` for one token, forward and backward: in its body, and in its head."""
    config = model.lm.config.get_text_config()
    head = model.outline.get_output_embeddings()
    head_weights = set(head.parameters()) if head is not None else set()
    embeddings = {module.weight for module in model.outline.modules() if isinstance(module, torch.nn.Embedding)}
    quantized_layers = layers_in_4bit(model.outline)
    in_body = 0.0
    in_head = 0.0
    for name, weight in model.outline.named_parameters():
        used: float = weight.numel()
        if name in quantized_layers:
            used = quantized_layers[name].in_features * quantized_layers[name].out_features
        if weight.ndim == 3 and getattr(config, "num_experts_per_tok", None):  # all experts in one tensor
            used *= min(1, config.num_experts_per_tok / len(weight))
        flop = used * (6 if weight.requires_grad else 4)  # a frozen weight needs no gradient of its own
        if weight in head_weights:
            in_head += flop
        elif weight.ndim > 1 and weight not in embeddings:
            in_body += flop
    return in_body, in_head
