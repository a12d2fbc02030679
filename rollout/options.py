"""The flags of a Rollout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sharding import FlagGroup, SharderOptions, flag


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(FlagGroup):
    """Which engine samples, and how vLLM is set up.

    Attributes:
        max_sequences_in_flight: The most completions that a rank decodes at once. A run's memory plan sets it.
        max_tokens_per_microbatch: The most prompt tokens in one prefill. A run's memory plan sets it.
        fast_kernels: Whether to use the device's fast paths. A run copies it from the Sharder's options.
    """

    max_sequences_in_flight: int = 128
    max_tokens_per_microbatch: int = 2048
    fast_kernels: bool = SharderOptions.fast_kernels

    rollout: str = flag(
        "auto",
        "torch (built in), vllm, vllm-server or module:Class; auto is vllm-server if its URL is given, "
        "vllm on a GPU if it is installed, and otherwise torch",
    )
    vllm_tensor_parallel_size: int = flag(1, "vllm: the ranks that share an engine", minimum=1, maximum=10**6)
    vllm_gpu_memory_utilization: float = flag(0.3, "vllm: the engine's share of a GPU's memory", above=0, below=1)
    vllm_enable_sleep_mode: bool = flag(False, "vllm: give that memory back while the policy trains")
    vllm_max_model_length: int | None = flag(
        None, "vllm: its context length; by default the run's longest sequence", minimum=2, maximum=10**8
    )
    vllm_engine_kwargs: dict[str, Any] | None = flag(
        None, 'vllm: any arguments of vllm.LLM, such as {"enforce_eager": true}'
    )
    vllm_server_base_url: str | None = flag(None, "vllm-server: its address, such as http://127.0.0.1:8000")
    vllm_server_timeout: float = flag(240.0, "vllm-server: seconds to wait for it to come up", above=0, maximum=10**6)
    vllm_request_timeout: float = flag(1200.0, "vllm-server: seconds to wait for a response", above=0, maximum=10**6)
    vllm_shared_dir: str | None = flag(
        None, "vllm-server: a folder for weights that it can read too; by default output_dir"
    )
    vllm_group_port: int = flag(51216, "vllm-server: the trainer's port for NCCL", minimum=1, maximum=65535)
    max_staleness: int = flag(
        0, "Sample and score this many steps ahead of the one that trains", minimum=0, maximum=1000
    )


Options = RolloutOptions  # its name in the first release
