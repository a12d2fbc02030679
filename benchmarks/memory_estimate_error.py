"""Print the table of docs/memory.md that compares the estimate's activations with the tensors that a CPU makes.

python -m benchmarks.memory_estimate_error
torchrun --nproc-per-node 2 -m benchmarks.memory_estimate_error

The second command gives the rows for sequence parallelism.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM

from algos.setup.memory_planner import MemoryPlan, MemoryPlanner, Workload
from rollout import Completion, Group, choose_logprob_path, make_microbatches
from sharding import Lora, ModelSize, Ranks, SharderOptions, ShardingLayout, make_sharder
from sharding.activation_memory import ActivationMemory
from sharding.activations import activation_limits, copy_stream

# The proportions of Llama 3 8B's layers. The vocabulary is so small that the layers set the peak.
CONFIG = LlamaConfig(
    hidden_size=64,
    intermediate_size=224,
    num_hidden_layers=8,
    num_attention_heads=4,
    num_key_value_heads=1,
    vocab_size=32,
)


def workload(prompt_tokens: int, completions: int, completion_tokens: int) -> Workload:
    """Of one group."""
    return Workload(
        prompts=1,
        group_size=completions,
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        longest=prompt_tokens + completion_tokens,
        samples=False,
    )


ONE_SEQUENCE = workload(1, 1, 2047)
SPLIT_GROUP = workload(1536, 4, 512)
ROW_TOKENS = 2048
TILE_TOKENS = 128  # a sixteenth of a row, as an 8B model's tile is of 150,000 tokens


@dataclass(frozen=True)
class Case:
    """A `work`, the `options` of its Sharder, and whether its MLPs are `tiled`."""

    work: Workload = ONE_SEQUENCE
    options: dict[str, Any] = field(default_factory=dict)
    tiled: bool = False


_CHECKPOINTING = {"gradient_checkpointing": True}
_OFFLOADING = _CHECKPOINTING | {"activation_offloading": True}
ONE_RANK = {
    "One sequence": Case(),
    "One sequence in bf16": Case(options={"bf16": True}),
    "Checkpointing": Case(options=_CHECKPOINTING),
    "Checkpointing, tiled": Case(options=_CHECKPOINTING, tiled=True),
    "Checkpointing, tiled, LoRA": Case(options=_CHECKPOINTING | {"lora": Lora(r=2)}, tiled=True),
    "Checkpointing, tiled, offloaded": Case(options=_OFFLOADING, tiled=True),
    "Checkpointing, tiled, offloaded, in bf16": Case(options=_OFFLOADING | {"bf16": True}, tiled=True),
    "A kept prompt": Case(SPLIT_GROUP),
    "A kept prompt in bf16": Case(SPLIT_GROUP, {"bf16": True}),
    "A kept prompt, checkpointing": Case(SPLIT_GROUP, _CHECKPOINTING),
}
_HALVES = {"sequence_parallel_size": 2, "sharding": "ddp"}
TWO_RANKS = {
    "2 sequence-parallel ranks": Case(options=_HALVES),
    "2 sequence-parallel ranks, checkpointing, tiled": Case(options=_HALVES | _CHECKPOINTING, tiled=True),
    "2 sequence-parallel ranks, a kept prompt": Case(SPLIT_GROUP, _HALVES),
}


class Comparison(NamedTuple):
    """Bytes. Those on the host are all that was offloaded in the passes."""

    measured: float
    estimated: float
    measured_on_host: float
    estimated_on_host: float


class _TensorBytes(TorchDispatchMode):
    """The `peak` of the tensors that operators make. torch's profiler would miss those that gloo's threads free."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        new_storages = _storages(result) - _storages((args, kwargs))
        if new_storages:
            self._sizes.update({storage: storage.nbytes() for storage in new_storages})
            self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


def compare(case: Case) -> Comparison:
    """The most that the passes of `case` allocate in this rank, beside the estimate. Every rank calls it."""
    options = SharderOptions(use_cpu=True, optim="sgd", **case.options)
    plan = MemoryPlan(ROW_TOKENS // options.sequence_parallel_size, bool(options.gradient_checkpointing), rows=1)
    with (
        _with_tiles_of(TILE_TOKENS if case.tiled else ROW_TOKENS),
        _uncounted_host_pages() as host_pages,
        Ranks(use_cpu=True) as ranks,
        make_sharder(options, ranks) as sharder,
    ):
        torch.manual_seed(0)
        sharder.load_policy(LlamaForCausalLM(CONFIG))
        with choose_logprob_path(sharder.policy, case.work.longest) as path:

            def run_passes(work: Workload) -> None:
                completions = [Completion([7 + index] * work.completion_tokens) for index in range(work.group_size)]
                groups = [Group([5] * work.prompt_tokens, completions)]
                for microbatch in make_microbatches(groups, sharder, path, plan.microbatch_tokens, keep_prompts=True):
                    sharder.backward(microbatch.score(sharder.policy).logps.sum())

            run_passes(workload(2, 1, 2))  # which allocates the gradients
            host_pages.clear()
            with _TensorBytes() as tensors:
                run_passes(case.work)
        planner = MemoryPlanner(ModelSize.of(CONFIG, options.lora), None, ShardingLayout.of(sharder), case.work)
        estimate = planner.estimate(plan)
        measured = max(ranks.gather(tensors.peak))
    return Comparison(measured, estimate.activations, sum(host_pages), estimate.host)


@contextmanager
def _with_tiles_of(tokens: int) -> Iterator[None]:
    with patch.multiple(activation_limits, MLP_TILE_VALUES=0, MIN_MLP_TILE_TOKENS=tokens):
        yield


@contextmanager
def _uncounted_host_pages() -> Iterator[list[int]]:
    """Offload into numpy's memory, so that only what a GPU would hold is counted. Yields the pages' sizes."""
    sizes: list[int] = []

    def host_page(source: torch.Tensor) -> torch.Tensor:
        sizes.append(len(source))
        return torch.from_numpy(np.empty(len(source), np.uint8))

    offloads = property(lambda memory: memory.layout.options.activation_offloading)
    with patch.object(copy_stream, "host_page", host_page), patch.object(ActivationMemory, "_offloads", offloads):
        yield sizes


def _row(name: str, measured: float, estimated: float) -> str:
    return f"| {name} | {measured / 1e6:.1f} | {estimated / 1e6:.1f} | {estimated / measured - 1:+.0%} |"


def main() -> None:
    with Ranks(use_cpu=True) as ranks:
        cases = TWO_RANKS if ranks.size > 1 else ONE_RANK
    for name, case in cases.items():
        found = compare(case)
        if ranks.rank == 0:
            print(_row(name, found.measured, found.estimated), flush=True)
            if found.measured_on_host:
                print(_row("The same, on the host", found.measured_on_host, found.estimated_on_host), flush=True)


if __name__ == "__main__":
    main()
