"""A step's tokens a second, its share of the device's matmul rate, and its peak memory."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Mapping, Sequence
from functools import cache

import torch

from rollout import Group
from rollout.logprobs.packed import Packed
from sharding.models.model import Model
from sharding.models.products import matmul, onednn_is_faster
from sharding.models.quantized import is_4bit


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s in the best of a few square matmuls. Their size doubles until one takes 5 ms, to keep this quick."""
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
        if min(seconds) > 0.005:
            break
    return best


def peak_memory(device: torch.device) -> int:
    """Bytes since the process began: the allocator's on a GPU, and resident ones on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def count_tokens(groups: Sequence[Group]) -> int:
    """As TRL counts them: a prompt once for each of its completions."""
    return sum(len(group.prompt_ids) + len(c.ids) for group in groups for c in group.completions)


class Throughput:
    """Counts the matmuls of linear layers on unique tokens: no attention, no recomputation, and a prompt once."""

    def __init__(self, policy: Model) -> None:
        self._policy = policy
        self._body_flop, self._head_flop = _flop_per_token(policy)

    def metrics(
        self, groups: Sequence[Group], computed: Sequence[Group], times: Mapping[str, float]
    ) -> dict[str, float]:
        """`computed` are the completions of the step's `groups` that the update did not skip. Every rank calls this."""
        ranks = self._policy.ranks
        rate = matmul_rate(ranks.device, torch.bfloat16 if self._policy.bf16 else torch.float32)
        rates, peaks = zip(*ranks.gather((rate, peak_memory(ranks.device))), strict=True)
        share = 0.0
        if computed and times["forward_backward_time"]:
            scored = sum(len(c.ids) for group in computed for c in group.completions)
            flop = self._body_flop * Packed.cost(computed) + self._head_flop * scored
            share = flop / times["forward_backward_time"] / sum(rates)
        return {
            "perf/tokens_per_second": count_tokens(groups) / times["step_time"],
            "perf/mfu": share,
            "perf/peak_memory_gb": max(peaks) / 1e9,
        }


def _flop_per_token(policy: Model) -> tuple[float, float]:
    """Forward and backward, in the model's body and in its head."""
    config = policy.lm.config.get_text_config()
    head = policy.outline.get_output_embeddings()
    head_weights = set(head.parameters()) if head is not None else set()
    tables = {module.weight for module in policy.outline.modules() if isinstance(module, torch.nn.Embedding)}
    in_body = 0.0
    in_head = 0.0
    for name, weight in policy.outline.named_parameters():
        used: float = weight.numel()
        if is_4bit(policy.weights[name]):
            used *= 2  # two weights to a byte
        if weight.ndim == 3 and getattr(config, "num_experts_per_tok", None):  # all experts in one tensor
            used *= min(1, config.num_experts_per_tok / len(weight))
        flop = used * (6 if weight.requires_grad else 4)  # a frozen weight needs no gradient of its own
        if weight in head_weights:
            in_head += flop
        elif weight.ndim > 1 and weight not in tables:
            in_body += flop
    return in_body, in_head
