"""What a Rollout is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of the same names."""

    max_sequences_in_flight: int = 128
    max_tokens_per_microbatch: int = 2048
    fast_kernels: bool = True
    max_staleness: int = 0
    vllm_tensor_parallel_size: int = 1
    vllm_gpu_memory_utilization: float = 0.3
    vllm_enable_sleep_mode: bool = False
    vllm_max_model_length: int | None = None
    vllm_engine_kwargs: dict[str, Any] | None = field(default=None, hash=False)
    vllm_server_base_url: str | None = None
    vllm_server_timeout: float = 240.0
    vllm_request_timeout: float = 1200.0
    vllm_shared_dir: str | None = None
    vllm_group_port: int = 51216
