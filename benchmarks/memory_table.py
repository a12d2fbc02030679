"""Print the calculated tables of docs/memory.md. They come from the estimate and the search that `--check` uses.

python -m benchmarks.memory_table
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from transformers import LlamaConfig

from algos.setup.memory_planner import GpuRoom, MemoryPlan, MemoryPlanner, Workload
from algos.setup.memory_search import FlagSearch
from rollout import SequenceParallelLimits
from sharding import Lora, MemoryEstimate, ModelSize, SharderOptions, ShardingLayout, choose_sharder

_LLAMA_3 = {"vocab_size": 128_256, "num_key_value_heads": 8}
MODELS = {  # the shapes of Llama 3
    "8B": LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, **_LLAMA_3),
    "70B": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **_LLAMA_3
    ),
}
METHODS = {
    "Full": SharderOptions(),
    "LoRA": SharderOptions(lora=Lora()),
    "QLoRA": SharderOptions(lora=Lora(), load_in_4bit=True),
}
LARGE_CARD = GpuRoom(80e9)
SMALL_CARD = GpuRoom(24e9)
SAMPLED = Workload(prompts=8, group_size=8, prompt_tokens=512, completion_tokens=1024, longest=1536, samples=True)
LENGTH_STEP = 1024
_USES = ("weights", "reference", "optimizer", "gradients", "activations", "sampling")


def one_sequence(tokens: int) -> Workload:
    """Supervised training on one sequence in each rank."""
    return Workload(
        prompts=1, group_size=1, prompt_tokens=1, completion_tokens=tokens - 1, longest=tokens, samples=False
    )


@cache
def _size(model: str, has_lora: bool) -> ModelSize:
    return ModelSize.of(MODELS[model], Lora() if has_lora else None)


def planner_for(model: str, method: str, ranks: int, work: Workload, **flags: object) -> MemoryPlanner:
    """In bf16. A run that samples has a reference."""
    options = replace(METHODS[method], **flags)
    size = _size(model, options.lora is not None)
    layout = ShardingLayout(choose_sharder(options, ranks)[1], options, ranks, bf16=True, on_gpu=True)
    return MemoryPlanner(size, size if work.samples and not options.lora else None, layout, work)


def longest_sequence(planner: MemoryPlanner, room: GpuRoom) -> tuple[int, MemoryEstimate | None]:
    """The most tokens that fit with the flags of `planner` and gradient checkpointing, and their estimate."""
    fitting = (0, None)
    for tokens in range(LENGTH_STEP, 1 << 24, LENGTH_STEP):
        estimate = replace(planner, workload=one_sequence(tokens)).estimate(MemoryPlan(1, checkpointing=True, rows=1))
        if not room.holds(estimate):
            break
        fitting = (tokens, estimate)
    return fitting


def longest_sequences() -> Iterator[str]:
    """8B on one and on eight 80 GB cards."""
    offloading = {"activation_offloading": True}
    split = {"sequence_parallel_size": 8}
    runs = [
        (1, "Full", {}),
        (1, "Full", {"cpu_offload": True}),
        (1, "Full", {"cpu_offload": True} | offloading),
        (1, "LoRA", {}),
        (1, "LoRA", offloading),
        (8, "Full", {}),
        (8, "Full", offloading),
        (8, "Full", split),
        (8, "Full", split | offloading),
    ]
    yield from _header(["Cards", "Training", "Flags", "Longest sequence", "Host memory for each rank, GB"])
    for ranks, method, flags in runs:
        tokens, estimate = longest_sequence(planner_for("8B", method, ranks, one_sequence(2), **flags), LARGE_CARD)
        figures = [f"**{tokens:,}**", f"{estimate.host / 1e9:.0f}"] if estimate else ["Does not fit", ""]
        yield _row([str(ranks), method, _typed(flags), *figures])


def qlora_on_small_cards() -> Iterator[str]:
    """70B on 24 GB cards, with one sequence of 2,048 tokens in each."""
    sharded = {"sharding": "fsdp2"}
    runs = [
        (2, sharded),
        (2, sharded | {"use_bnb_nested_quant": True, "activation_offloading": True}),
        (2, sharded | {"cpu_offload": True}),
        (4, sharded | {"activation_offloading": True}),
    ]
    parts = ["Weights", "Optimizer and gradients", "Activations"]
    yield from _header(["Cards", "Flags", *parts, "Peak", "Fits", "On the host", "Longest sequence"])
    for ranks, flags in runs:
        planner = planner_for("70B", "QLoRA", ranks, one_sequence(2048), **flags)
        estimate = planner.estimate(MemoryPlan(1, checkpointing=True, rows=1))
        sizes = [estimate.weights, estimate.optimizer + estimate.gradients, estimate.activations]
        cells = [str(ranks), _typed(flags), *map(_gigabytes, sizes), f"**{_gigabytes(estimate.peak)}**"]
        longest, _ = longest_sequence(planner, SMALL_CARD)
        fits = "Yes" if SMALL_CARD.holds(estimate) else "No"
        yield _row([*cells, fits, _gigabytes(estimate.host), f"{longest:,}" if longest else "None"])


def sampling_runs() -> Iterator[str]:
    """The cheapest flags for a step that samples, on 80 GB cards."""
    runs = [("8B", "Full", 1), ("8B", "Full", 8), ("8B", "LoRA", 1)]
    runs += [("70B", "Full", 32), ("70B", "LoRA", 8), ("70B", "QLoRA", 1)]
    yield from _header(["Model", "Training", "Cards", *map(str.capitalize, _USES), "Peak", "Micro-batch", "Flags"])
    for model, method, ranks in runs:
        sizes = SequenceParallelLimits(configs={model: MODELS[model]}).sizes
        planner = planner_for(model, method, ranks, SAMPLED)
        found = FlagSearch(planner=planner, room=LARGE_CARD, sequence_parallel_sizes=sizes).cheapest()
        assert found
        flags = {name: value for name, value in found.flags.items() if name != "sharding"}
        if found.plan.checkpointing:
            flags = {"gradient_checkpointing": True} | flags
        cells = [model, method, str(ranks), *(_gigabytes(getattr(found.estimate, use)) for use in _USES)]
        yield _row(
            [*cells, f"**{_gigabytes(found.estimate.peak)}**", f"{found.plan.microbatch_tokens:,}", _typed(flags)]
        )


def tables() -> list[str]:
    """In Markdown."""
    return ["\n".join(table()) for table in (longest_sequences, qlora_on_small_cards, sampling_runs)]


def _typed(flags: dict[str, object]) -> str:
    words = [f"--{name}" if value is True else f"--{name} {str(value).lower()}" for name, value in flags.items()]
    return " ".join(f"`{word}`" for word in words)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f}"


def _header(titles: Sequence[str]) -> Iterator[str]:
    yield _row(titles)
    yield "|---" * len(titles) + "|"


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


if __name__ == "__main__":
    print("\n\n".join(tables()))
