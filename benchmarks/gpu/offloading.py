"""The time and the memory of one long sequence's forward and backward pass, with and without offloading."""

from __future__ import annotations

import gc
import random
from statistics import median

from benchmarks.gpu.workloads import QWEN3_1_7B, Shape
from benchmarks.speed.trainers import now
from benchmarks.speed.workloads import Row

TOKENS = 32_768
REHEARSAL_TOKENS = 256
_END_TOKEN = 2


def measure_offloading(device: str, timed_steps: int) -> Row:
    """The figures `on` and `off`, both with gradient checkpointing."""
    shape = QWEN3_1_7B if device == "cuda" else QWEN3_1_7B.tiny()
    tokens = TOKENS if device == "cuda" else REHEARSAL_TOKENS
    figures: Row = {"model": shape.name, "tokens": tokens}
    for name, offloading in (("off", False), ("on", True)):
        figures[name] = _measure(shape, tokens, device, offloading, timed_steps)
        gc.collect()  # or this model could count in the next one's peak
    return figures


def _measure(shape: Shape, tokens: int, device: str, offloading: bool, timed_steps: int) -> Row:
    import torch

    from benchmarks.gpu.weights import make_model
    from rollout import Completion, Group, choose_logprob_path
    from sharding import Ranks, SharderOptions, make_sharder
    from sharding.device_stats import peak_memory

    ids = random.Random(0).choices(range(_END_TOKEN + 1, shape.vocab_size), k=tokens)
    groups = [Group(ids[:1], [Completion(ids[1:])])]
    options = SharderOptions(bf16=True, gradient_checkpointing=True, activation_offloading=offloading)
    with Ranks(use_cpu=device == "cpu") as ranks, make_sharder(options, ranks) as sharder:
        sharder.load_policy(make_model(shape, _END_TOKEN, pad_token=0, device=device))
        with choose_logprob_path(sharder.policy, tokens) as path:

            def timed_pass() -> float:
                started = now()
                sharder.backward(-path(sharder.policy, groups).logps.mean())
                return now() - started

            first_seconds = timed_pass()  # it compiles, pins the host's memory, and allocates the gradients
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            seconds = median(timed_pass() for _ in range(timed_steps))
        return {"seconds": seconds, "first_seconds": first_seconds, "peak_gb": peak_memory(ranks.device) / 1e9}
