"""Measure the bytes of a QLoRA base that each CPU rank holds, once it is loaded and at the peak of loading.

torchrun --nproc-per-node 2 -m benchmarks.qlora_memory --sharding fsdp2
"""

from __future__ import annotations

import argparse
import gc
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.profiler import profile

from sharding import Lora, Ranks, Sharder, SharderOptions, make_sharder
from sharding.state.weight_files import weight_files


class HeldBytes(NamedTuple):
    """One rank's bytes: those of the `base` once it is loaded, and the `peak` of all tensors before that."""

    base: int
    peak: int


def resident_bytes() -> int:
    """The bytes of all tensors in this process, whoever holds them."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors if not hasattr(tensor, "to_local")]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def measure(sharder: Sharder, model: str) -> HeldBytes:
    """Load `model` as the policy of `sharder`. All that this leaves in memory counts as the base, but the adapter."""
    before = resident_bytes()
    with profile(profile_memory=True) as loading:
        sharder.load_policy(model)
    resident = resident_bytes() - before
    adapter = sum(shard.nbytes for shard in sharder.policy.parts(trainable=True).values())

    # torch counts a file that it maps as an allocation, though those pages are the system's cache.
    file_sizes = {path.stat().st_size for path in weight_files(model)}
    events = [event for event in loading.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    peak = max(accumulate(change for change in changes if abs(change) not in file_sizes))
    return HeldBytes(resident - adapter, peak)


def main() -> None:
    """Print the largest figures of any rank."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sharding", default="fsdp2")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--use_bnb_nested_quant", action="store_true")
    flags = vars(parser.parse_args())
    model = flags.pop("model")
    options = SharderOptions(load_in_4bit=True, lora=Lora(r=1), **flags)  # an adapter too small to matter
    with Ranks(use_cpu=True) as ranks, make_sharder(options, ranks) as sharder:
        held = ranks.gather(measure(sharder, model))
        if ranks.rank == 0:
            print(f"Base: {max(rank.base for rank in held) / 1e6:.1f} MB")
            print(f"Peak while loading: {max(rank.peak for rank in held) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
