"""Print the table of docs/sharding.md: the memory plan and its estimate, for large models on 80 GB cards.

python -m benchmarks.memory_table
"""

from __future__ import annotations

from collections.abc import Iterator

from transformers import LlamaConfig

from algos.setup.memory_planner import USABLE_SHARE, MemoryPlanner, Workload
from sharding.backends.registry import SHARDERS
from sharding.memory_estimate import ModelSize, ShardingLayout
from sharding.options import Lora, SharderOptions

CARD = 80e9
MODELS = {  # the shapes of Mistral 7B and of Llama 2 70B
    "7B": LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_key_value_heads=8),
    "70B": LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, num_key_value_heads=8
    ),
}
WORKLOAD = Workload(prompts=8, group_size=8, prompt_tokens=512, completion_tokens=1024, longest=1536, samples=True)
RUNS = [
    ("7B", "Full", "none", 1, SharderOptions()),
    ("7B", "Full", "fsdp2", 8, SharderOptions()),
    ("7B", "Full", "zero3", 8, SharderOptions()),
    ("7B", "LoRA", "none", 1, SharderOptions(lora=Lora())),
    ("70B", "Full", "fsdp2", 32, SharderOptions(gather_for_generation=False)),
    ("70B", "Full", "fsdp2", 64, SharderOptions(gather_for_generation=False)),
    ("70B", "LoRA", "fsdp2", 8, SharderOptions(lora=Lora(), gather_for_generation=False)),
    ("70B", "QLoRA", "none", 1, SharderOptions(lora=Lora(), load_in_4bit=True)),
]
PARTS = ("weights", "reference", "optimizer", "gradients", "activations", "sampling")


def table() -> Iterator[str]:
    titles = ["Model", "Training", "Layout", *map(str.capitalize, PARTS), "Peak", "Micro-batch", "Checkpointing"]
    yield _row(titles)
    yield "|---" * len(titles) + "|"
    for name, training, sharding, ranks, options in RUNS:
        model = ModelSize.of(MODELS[name], options.lora)
        layout = ShardingLayout(SHARDERS.find(sharding), options, ranks, bf16=True, on_gpu=True)
        planner = MemoryPlanner(model, None if options.lora else model, layout, WORKLOAD)
        plan = planner.choose(USABLE_SHARE * CARD, tokens=None, checkpointing=None, rows=None)
        estimate = planner.estimate(plan)
        cells = [name, training, "One card" if ranks == 1 else f"`{sharding}` on {ranks}"]
        cells += [f"{getattr(estimate, part) / 1e9:.1f}" for part in PARTS]
        cells.append(f"**{estimate.peak / 1e9:.0f}**")
        if estimate.peak > USABLE_SHARE * CARD:
            cells += ["Does not fit", ""]
        else:
            cells += [f"{plan.microbatch_tokens:,}", "On" if plan.checkpointing else "Off"]
        yield _row(cells)


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


if __name__ == "__main__":
    print("\n".join(table()))
