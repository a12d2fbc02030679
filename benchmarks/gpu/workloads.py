"""What is timed on a GPU, at full size and at the rehearsal's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.speed.workloads import Job, Peer, Row

OURS = "policy-zoo"
TRL_SAMPLERS = {"trl": "generate", "trl-continuous": "continuous"}
TRAINERS = (OURS, *TRL_SAMPLERS)

_COMMON = {"learning_rate": 1e-6, "shuffle_dataset": False, "disable_tqdm": True, "bf16": True}


@dataclass(frozen=True)
class Shape:
    """A random model: the sizes in its Qwen3 configuration, and the mean length of its samples."""

    name: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    tie_word_embeddings: bool
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151_936
    mean_length: int = 250

    def tiny(self) -> Shape:
        return Shape(
            name=self.name,
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            tie_word_embeddings=self.tie_word_embeddings,
            num_key_value_heads=2,
            head_dim=16,
            vocab_size=512,
            mean_length=8,
        )


QWEN3_1_7B = Shape(
    name="1.7B",
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=28,
    num_attention_heads=16,
    tie_word_embeddings=True,
)
QWEN3_8B = Shape(
    name="8B",
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    tie_word_embeddings=False,
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One optimizer step, and TRL's ways to fit it in memory."""

    shape: Shape
    prompts: int
    max_completion_length: int | None = None  # None: DPO
    samples: int = 8  # for each prompt
    prompt_tokens: int | None = None  # solved problems fill each prompt to this length
    lora_rank: int | None = None
    peers: tuple[Peer, ...]  # for an 80 GB card. Each is tried if the one before runs out of memory

    @property
    def algorithm(self) -> str:
        return "grpo" if self.max_completion_length else "dpo"

    @property
    def trainers(self) -> tuple[str, ...]:
        return TRAINERS if self.algorithm == "grpo" else (OURS, "trl")

    def tiny(self) -> Workload:
        return replace(
            self,
            shape=self.shape.tiny(),
            prompts=4,
            max_completion_length=24 if self.max_completion_length else None,
            samples=4,
            prompt_tokens=160 if self.prompt_tokens else None,
            peers=(replace(self.peers[0], microbatch=4),),
        )

    def job(self, model: str, device: str, rows: list[Row], timed_steps: int) -> Job:
        """Every step has the same `rows`, so that trainers are timed on the same prompts. The first step warms up."""
        settings: dict[str, Any] = dict(_COMMON)
        rewards = []
        if self.algorithm == "grpo":
            settings["num_generations"] = self.samples
            settings["max_completion_length"] = self.max_completion_length
            settings["beta"] = 0.04
            rewards.append(distinct_tokens)
        if self.lora_rank:
            settings["lora_r"] = self.lora_rank
            settings["lora_alpha"] = 2 * self.lora_rank
        steps = 1 + timed_steps
        return Job(self.algorithm, model, device, rows * steps, self.prompts, steps, settings, rewards)

    def peers_for(self, sampler: str, memory_gb: float) -> list[Peer]:
        """TRL's settings in the order to try them, on a card of this size."""
        peers = list(self.peers)
        if memory_gb > 120:
            peers.insert(0, replace(peers[0], microbatch=2 * peers[0].microbatch))
        # Continuous batching casts the weights to bf16 anyway, and `generate` would keep a float32 cache without it.
        return [replace(peer, sampler=sampler, dtype="bfloat16") for peer in peers]


WORKLOADS = {
    "gpu-grpo": Workload(
        shape=QWEN3_1_7B,
        prompts=32,
        max_completion_length=1024,
        peers=(Peer(16), Peer(8), Peer(32, checkpointing=True), Peer(8, checkpointing=True)),
    ),
    "gpu-grpo-long": Workload(
        shape=QWEN3_1_7B,
        prompts=8,
        max_completion_length=512,
        prompt_tokens=4000,
        peers=(Peer(4), Peer(2), Peer(1), Peer(4, checkpointing=True)),
    ),
    "gpu-dpo": Workload(
        shape=QWEN3_1_7B,
        prompts=64,
        peers=(Peer(16), Peer(8), Peer(4), Peer(16, checkpointing=True)),
    ),
    # Without checkpointing, so few samples fit beside an 8B model that the host would be the limit.
    "gpu-lora": Workload(
        shape=QWEN3_8B,
        prompts=16,
        max_completion_length=1024,
        lora_rank=16,
        peers=tuple(Peer(size, checkpointing=True) for size in (16, 8, 4)),
    ),
}


def distinct_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(len(set(ids))) for ids in completion_ids]
