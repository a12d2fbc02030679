"""The peak of the layers' activations on a CPU, with and without MLP tiling, as torch's allocator counts it.

python -m benchmarks.mlp_tiling_memory
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import profile
from transformers import Qwen2Config, Qwen2ForCausalLM

from sharding import Ranks, SharderOptions, make_sharder
from sharding.activations import activation_limits

QWEN2_5_0_5B = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}


def peak_megabytes(work: Callable[[], Any]) -> float:
    """The most that `work` has allocated at once."""
    with profile(profile_memory=True) as profiler:
        work()
    results: Any = profiler.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 1e6


def measure(tokens: int, layers: int) -> tuple[float, float]:
    """The peak of an update with gradient checkpointing, and that of a pass without gradients. The head is left out."""
    lm = Qwen2ForCausalLM(Qwen2Config(**QWEN2_5_0_5B, num_hidden_layers=layers, vocab_size=256))
    ids = torch.randint(256, (1, tokens))
    with Ranks(use_cpu=True) as ranks, make_sharder(SharderOptions(gradient_checkpointing=True), ranks) as sharder:
        sharder.load_policy(lm)

        def forward(ids: torch.Tensor) -> torch.Tensor:
            return sharder.policy.run(lambda lm: lm.model(ids, use_cache=False).last_hidden_state.sum())

        sharder.backward(forward(ids[:, :8]))  # this allocates the gradients, which are no activations
        update = peak_megabytes(lambda: sharder.backward(forward(ids)))
        with torch.no_grad():
            return update, peak_megabytes(lambda: forward(ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()
    for label, least_tokens in (("whole", args.tokens), ("tiled", activation_limits.MIN_MLP_TILE_TOKENS)):
        with patch.object(activation_limits, "MIN_MLP_TILE_TOKENS", least_tokens):
            update, frozen = measure(args.tokens, args.layers)
        print(f"{label}: update {update:.0f} MB, without gradients {frozen:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
