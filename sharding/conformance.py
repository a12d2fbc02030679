"""Check a Sharder against plain torch, on a tiny model: torchrun --nproc-per-node 2 -m sharding.conformance NAME

NAME is what `--sharding` takes.
"""

from __future__ import annotations

import argparse
import copy
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils.logging import disable_progress_bar

from sharding.base import Sharder
from sharding.choice import make_sharder
from sharding.errors import RunError, UserError, report
from sharding.launch.ranks import Ranks
from sharding.models.model import Model
from sharding.options import Options
from sharding.state.files import Stored
from sharding.state.training import Tensors

_RATE = 1e-2
_ADAMW = Options(bf16=False, adam_epsilon=1e-3, max_grad_norm=0.5, gradient_checkpointing=False)
_CASES = {  # whether there is an adapter, and the options
    "SGD": (False, replace(_ADAMW, optim="sgd", max_grad_norm=0)),
    "AdamW with clipping and checkpointing": (False, replace(_ADAMW, gradient_checkpointing=True)),
    "LoRA, sampling in lockstep": (True, replace(_ADAMW, gather_for_generation=False)),
}


def _tiny_model(lora: bool) -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True, initializer_range=0.3)
    model = AutoModelForCausalLM.from_config(config)
    return (get_peft_model(model, LoraConfig(r=2, init_lora_weights=False)) if lora else model).eval()


def _loss(lm: Any, text: int) -> Tensor:
    ids = torch.arange(text, 2 * text + 3, device=lm.device)[None] % 50
    return lm(input_ids=ids, labels=ids, use_cache=False).loss


def _require(what: str, found: Any, expected: Any) -> None:
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_device=False, msg=lambda x: f"{what}: {x}")


class _Trial:
    """A Sharder and plain torch, given the same work."""

    def __init__(self, sharder: Sharder, lora: bool) -> None:
        self.sharder, self.ranks, self.plain = sharder, sharder.ranks, _tiny_model(lora)
        sharder.load_policy(_tiny_model(lora))
        self.weights = [weight for weight in self.plain.parameters() if weight.requires_grad]
        adamw = torch.optim.AdamW(self.weights, _RATE, eps=sharder.options.adam_epsilon, weight_decay=0)
        self.optimizer = torch.optim.SGD(self.weights, _RATE) if sharder.options.optim == "sgd" else adamw

    def step(self, what: str, texts: list[list[int]]) -> None:
        """`texts` are each rank's micro-batches."""
        own = texts[self.ranks.rank]
        for index in range(max(1, *map(len, texts)) if self.sharder.lockstep else len(own)):
            loss = self.sharder.policy.run(partial(_loss, text=own[index] if index < len(own) else 0))
            self.sharder.backward(loss * (index < len(own)))
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        for text in (text for share in texts for text in share):
            _loss(self.plain, text).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.weights, self.sharder.options.max_grad_norm or math.inf)
        self.optimizer.step()
        _require(f"The gradient's norm in {what}", self.sharder.step(_RATE), float(norm))
        self.compare_weights(f"The weights after {what}")

    def bad_step(self) -> None:
        self.sharder.backward(self.sharder.policy.run(partial(_loss, text=1)) * (1 if self.ranks.rank else math.nan))
        _require("Whether a NaN in one rank leaves the norm finite", math.isfinite(self.sharder.step(_RATE)), False)
        self.compare_weights("The weights after a step with NaN")

    def compare_weights(self, what: str) -> None:
        merged = copy.deepcopy(self.plain).merge_and_unload() if hasattr(self.plain, "peft_config") else self.plain
        _require(what, {name: x.clone() for name, x in self.sharder.stream()}, dict(merged.named_parameters()))

    @torch.no_grad()
    def compare_passes(self, what: str, model: Model, plain: Any) -> None:
        _require(what, model.run(partial(_loss, text=self.ranks.rank)), _loss(plain, self.ranks.rank))

        def uneven(lm: Any) -> list[Tensor]:
            return [_loss(lm, text) for text in range(2 * self.ranks.rank)]

        _require(f"{what} in unequal numbers", model.run_apart(uneven), uneven(plain))

    def round_trip(self, folder: Path) -> None:
        """Write a checkpoint, take a step that plain torch does not, and read the checkpoint."""
        tensors = Tensors(self.sharder, None)
        files = [path for own in self.ranks.gather(tensors.save(folder)) for path in own]
        self.sharder.backward(self.sharder.policy.run(partial(_loss, text=7)))
        self.sharder.step(_RATE)
        tensors.load(Stored(files), updates=3)
        self.compare_weights("The weights from a checkpoint")

    def run(self) -> None:
        start, others = copy.deepcopy(self.plain), range(1, self.ranks.size)
        reference = self.sharder.reference(moving=True)
        self.step("a step with unequal shares", [[1, 2, 3], *([3 + rank] for rank in others)])
        self.compare_passes("The policy's passes", self.sharder.policy, self.plain)
        self.step("a step with empty shares", [[4, 5], *([] for _ in others)])
        self.bad_step()
        self.step("a step with no samples", [[] for _ in range(self.ranks.size)])
        self.compare_passes("The reference's passes", reference, start)

        self.sharder.move(reference, 0.25)
        for old, new in zip(start.parameters(), self.plain.parameters(), strict=True):
            old.data.lerp_(new.data, 0.25)
        self.compare_passes("A moved reference's passes", reference, start)
        self.sharder.discard(reference)
        with tempfile.TemporaryDirectory() as folder:
            self.sharder.save(Path(folder), "float32")
            self.round_trip(self.ranks.on_first(lambda: Path(folder)))
        self.step("a step after resuming", [[rank] for rank in range(self.ranks.size)])


def check(name: str, use_cpu: bool = False) -> Iterator[str]:
    """Each case's name, once it has passed. A wrong result raises AssertionError."""
    with Ranks(use_cpu, timeout=120) as ranks:
        for case, (lora, options) in _CASES.items():
            with closing(make_sharder(name, options, ranks)) as sharder:
                _Trial(sharder, lora).run()
            yield f"Rank {ranks.rank} of {ranks.size} passed: {case}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--use_cpu", action="store_true")
    disable_progress_bar()
    try:
        for line in check(**vars(parser.parse_args())):
            print(line, flush=True)
    except (UserError, RunError) as error:
        sys.exit(report(error))


if __name__ == "__main__":
    main()
