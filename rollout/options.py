"""The flags of a Rollout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sharding import FlagGroup, SharderOptions, flag


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(FlagGroup):
    """Which engine samples, and how vLLM or the servers are set up.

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
        "torch (built in), vllm, vllm-server, sglang-server or module:Class; auto is vllm-server if a URL is given, "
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
    vllm_server_base_url: str | None = flag(
        None,
        "servers: their addresses, such as http://127.0.0.1:8000 http://127.0.0.1:8001",
        alias="server_urls",
    )
    vllm_server_timeout: float = flag(
        240.0, "servers: seconds to wait for each to come up", above=0, maximum=10**6, alias="server_timeout"
    )
    vllm_request_timeout: float = flag(
        1200.0, "servers: seconds to wait for a response", above=0, maximum=10**6, alias="server_request_timeout"
    )
    vllm_shared_dir: str | None = flag(
        None, "servers: a folder for weights that they can read too; by default output_dir", alias="server_shared_dir"
    )
    vllm_group_port: int = flag(
        51216, "servers: the trainer's port for NCCL", minimum=1, maximum=65535, alias="server_group_port"
    )
    sglang_broadcast_weights: bool = flag(
        False, "sglang-server: send the weights by NCCL, or by gloo on a CPU, and not through a folder"
    )
    max_staleness: int = flag(
        0, "Sample and score this many steps ahead of the one that trains", minimum=0, maximum=1000
    )

    def __post_init__(self) -> None:
        urls: object = self.vllm_server_base_url
        if isinstance(urls, list | tuple) and urls and all(isinstance(url, str) for url in urls):
            object.__setattr__(self, "vllm_server_base_url", " ".join(urls))  # it is released as a string
        super().__post_init__()

    @property
    def server_urls(self) -> list[str]:
        """Each of the addresses in `vllm_server_base_url`, which has spaces or commas between them."""
        return (self.vllm_server_base_url or "").replace(",", " ").split()


Options = RolloutOptions  # its name in the first release
