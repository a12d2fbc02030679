"""The hardware that a run is planned for: the ranks that it has, or with `--check` the GPUs that its flags describe."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import torch

from algos.config.settings import Settings
from algos.setup import memory_planner
from sharding import Ranks, Sharder, SharderOptions, ShardingLayout, UserError, choose_sharder, make_sharder

DEFAULT_GPU_MEMORY = 80  # GB


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What the memory plan and the checks of the layout go by.

    Attributes:
        ranks: The number of ranks.
        device: Each rank's.
        gpu_bytes: The memory of each GPU, or None on CPUs.
        is_described: Whether `--num_gpus` and `--gpu_memory` stand in for the machine, so that only `--check` can run.
    """

    ranks: int
    device: torch.device
    gpu_bytes: float | None
    is_described: bool = False

    @classmethod
    def of(cls, settings: Settings, ranks: Ranks) -> Hardware:
        """Every rank calls this at once."""
        num_gpus = settings.memory.num_gpus
        given_bytes = 1e9 * settings.memory.gpu_memory if settings.memory.gpu_memory else None
        own_bytes = memory_planner.device_memory(ranks)
        if settings.run.check and (num_gpus or given_bytes):
            gpu_bytes = given_bytes or own_bytes or 1e9 * DEFAULT_GPU_MEMORY
            return cls(
                ranks=num_gpus or ranks.size, device=torch.device("cuda"), gpu_bytes=gpu_bytes, is_described=True
            )

        if num_gpus and num_gpus != ranks.size:
            raise UserError(
                f"--num_gpus {num_gpus} starts no ranks, and this launch has {ranks.size}. Add --check to plan for "
                f"them, or start them with torchrun --nproc-per-node {num_gpus}."
            )
        if own_bytes is None and given_bytes and ranks.rank == 0:
            warnings.warn("--gpu_memory has no effect on a CPU, except with --check.", stacklevel=4)
        if own_bytes and given_bytes:
            own_bytes = min(own_bytes, given_bytes)
        return cls(ranks=ranks.size, device=ranks.device, gpu_bytes=own_bytes)

    @property
    def on_gpu(self) -> bool:
        """Whether the ranks compute on GPUs."""
        return self.device.type == "cuda"

    def open_sharder(self, options: SharderOptions, ranks: Ranks) -> Sharder:
        """The run's Sharder. For described GPUs, `options` are only checked, and one that shards nothing stands in."""
        if not self.is_described:
            return make_sharder(options, ranks)
        choose_sharder(options, self.ranks)
        _, replicated = choose_sharder(SharderOptions(sharding="ddp"), ranks.size)
        return replicated(replace(options, sequence_parallel_size=1, activation_offloading=False, bf16=None), ranks)

    def layout(self, options: SharderOptions, sharder: Sharder) -> ShardingLayout:
        """How the run would hold its models with `options`. `sharder` is what `open_sharder` has returned."""
        _, kind = choose_sharder(options, self.ranks)
        bf16 = options.bf16 is not False if self.is_described else sharder.bf16
        return ShardingLayout(kind, options, self.ranks, bf16, self.on_gpu)
