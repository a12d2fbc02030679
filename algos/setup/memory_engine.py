"""What a vLLM engine on the training GPUs needs of each of them, before it can start."""

from __future__ import annotations

import math
from dataclasses import dataclass

from algos.setup.memory_planner import USABLE_SHARE, GpuRoom, MemoryPlanner
from rollout import RolloutOptions


@dataclass(frozen=True, kw_only=True)
class EngineMemory:
    """The least that the engine holds in one rank.

    Attributes:
        weights: The bytes of its own copy of the policy.
        cache: The bytes of the KV cache for one sequence of `context` tokens. With less, vLLM refuses to start.
        context: Its context length.
    """

    weights: float
    cache: float
    context: int

    @classmethod
    def of(cls, planner: MemoryPlanner, options: RolloutOptions) -> EngineMemory:
        """For the policy and the workload of `planner`."""
        model = planner.model
        value_bytes = planner.layout.compute_bytes
        ranks = options.vllm_tensor_parallel_size
        context = (options.vllm_engine_kwargs or {}).get("max_model_len")
        if not isinstance(context, int) or context < 1:
            context = options.vllm_max_model_length or planner.workload.longest
        head_dim = model.query_width // model.heads
        key_width = max(model.key_width / ranks, head_dim)  # with more ranks than key heads, those are repeated
        cache = 2 * value_bytes * model.layers * key_width * context
        return cls(weights=value_bytes * model.weights / ranks, cache=cache, context=context)

    def fits(self, room: GpuRoom) -> bool:
        """Whether the engine's share in `room` is enough. It is if there is no engine."""
        return not room.engine_share or self.weights + self.cache <= room.engine_share * room.gpu_bytes

    def share_for(self, room: GpuRoom) -> float:
        """The engine's share in `room` if that is enough, or else one that is, with a tenth for its working memory."""
        if self.fits(room):
            return room.engine_share
        return math.ceil(100 * (self.weights + self.cache) / (USABLE_SHARE * room.gpu_bytes)) / 100
