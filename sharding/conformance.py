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
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils.logging import disable_progress_bar

from sharding.backends.registry import make_sharder
from sharding.distributed.ranks import Ranks
from sharding.errors import RunError, UserError, report_error
from sharding.models.lora import has_adapter
from sharding.models.prepared_model import PreparedModel
from sharding.options import SharderOptions
from sharding.sharder import Sharder
from sharding.state.sharded_state import ShardedState


class _Case(NamedTuple):
    name: str
    options: SharderOptions
    lora: bool = False


_LEARNING_RATE = 1e-2
_VOCAB_SIZE = 50
_ADAMW = SharderOptions(seed=0, bf16=False, adam_epsilon=1e-3, max_grad_norm=0.5, gradient_checkpointing=False)
_CASES = [
    _Case("SGD", replace(_ADAMW, optim="sgd", max_grad_norm=0)),
    _Case("AdamW with clipping and checkpointing", replace(_ADAMW, gradient_checkpointing=True)),
    _Case("LoRA, sampling in lockstep", replace(_ADAMW, gather_for_generation=False), lora=True),
]


def _tiny_model(lora: bool) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=_VOCAB_SIZE,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.3,
    )
    model = AutoModelForCausalLM.from_config(config)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))
    return model.eval()


def _loss(lm: Any, sample: int) -> Tensor:
    """The language-model loss on a made-up sequence, whose tokens and length depend on the number `sample`."""
    ids = torch.arange(sample, 2 * sample + 3, device=lm.device)[None] % _VOCAB_SIZE  # (1, sample + 3)
    return lm(input_ids=ids, labels=ids, use_cache=False).loss


def _assert_close(what: str, found: Any, expected: Any) -> None:
    torch.testing.assert_close(
        found, expected, rtol=1e-4, atol=1e-5, check_device=False, msg=lambda mismatch: f"{what}: {mismatch}"
    )


class _Comparison:
    """Gives a Sharder and plain torch the same work, and compares the results. Plain torch does all ranks' work."""

    def __init__(self, sharder: Sharder, lora: bool) -> None:
        self.sharder = sharder
        self.ranks = sharder.ranks
        self.plain_model = _tiny_model(lora)
        sharder.load_policy(_tiny_model(lora))
        self.plain_weights = [weight for weight in self.plain_model.parameters() if weight.requires_grad]
        self.plain_optimizer: torch.optim.Optimizer
        if sharder.options.optim == "sgd":
            self.plain_optimizer = torch.optim.SGD(self.plain_weights, _LEARNING_RATE)
        else:
            epsilon = sharder.options.adam_epsilon
            self.plain_optimizer = torch.optim.AdamW(self.plain_weights, _LEARNING_RATE, eps=epsilon, weight_decay=0)

    def run(self) -> None:
        """Make all the checks. A wrong result raises AssertionError."""
        all_ranks = range(self.ranks.size)
        plain_reference = copy.deepcopy(self.plain_model)
        reference = self.sharder.reference(moving=True)

        unequal_shares = [[1, 2, 3] if rank == 0 else [3 + rank] for rank in all_ranks]
        self._check_step("a step with unequal shares", unequal_shares)
        self._check_forward_passes("The policy's passes", self.sharder.policy, self.plain_model)
        self._check_step("a step with empty shares", [[4, 5] if rank == 0 else [] for rank in all_ranks])
        self._check_nan_step()
        self._check_step("a step with no samples", [[] for _ in all_ranks])
        self._check_forward_passes("The reference's passes", reference, plain_reference)

        self.sharder.move(reference, 0.25)
        for old, new in zip(plain_reference.parameters(), self.plain_model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.25)
        self._check_forward_passes("A moved reference's passes", reference, plain_reference)
        self.sharder.discard(reference)

        with tempfile.TemporaryDirectory() as own_folder:
            self.sharder.save(Path(own_folder), "float32")
            shared_folder = self.ranks.on_first(lambda: Path(own_folder))
            self._check_resume(shared_folder)
        self._check_step("a step after resuming", [[rank] for rank in all_ranks])
        if self.sharder.interleaves_passes:
            self._check_interleaved_step()

    def _check_step(self, what: str, samples_by_rank: list[list[int]]) -> None:
        """Take a step in which each sample is a micro-batch, and compare the gradient's norm and the new weights."""
        own_samples = samples_by_rank[self.ranks.rank]
        for sample in own_samples:
            self._backward(sample)
        if self.sharder.lockstep:  # every rank makes the same number of passes, and at least one
            pass_count = max(1, *map(len, samples_by_rank))
            for _ in range(pass_count - len(own_samples)):
                self._backward(sample=0, loss_scale=0.0)
        self._step_and_compare(what, samples_by_rank)

    def _check_interleaved_step(self) -> None:
        """The first forward pass gets its backward pass last, as a prompt's does that is kept across micro-batches."""
        samples_by_rank = [[rank, 2 + rank, 4 + rank] for rank in range(self.ranks.size)]
        first_sample, *later_samples = samples_by_rank[self.ranks.rank]
        waiting_loss = self.sharder.policy.run(partial(_loss, sample=first_sample))
        for sample in later_samples:
            self._backward(sample)
        self.sharder.backward(waiting_loss)
        self._step_and_compare("a step with interleaved passes", samples_by_rank)

    def _step_and_compare(self, what: str, samples_by_rank: list[list[int]]) -> None:
        for weight in self.plain_weights:
            weight.grad = torch.zeros_like(weight)
        for sample in chain.from_iterable(samples_by_rank):
            _loss(self.plain_model, sample).backward()
        plain_norm = torch.nn.utils.clip_grad_norm_(self.plain_weights, self.sharder.options.max_grad_norm or math.inf)
        self.plain_optimizer.step()

        norm = self.sharder.step(_LEARNING_RATE)
        _assert_close(f"The gradient's norm in {what}", norm, float(plain_norm))
        self._check_weights(f"The weights after {what}")

    def _check_nan_step(self) -> None:
        """A NaN in one rank has to make every rank skip the step."""
        self._backward(sample=1, loss_scale=math.nan if self.ranks.rank == 0 else 1.0)
        norm = self.sharder.step(_LEARNING_RATE)
        _assert_close("Whether a NaN in one rank leaves the norm finite", math.isfinite(norm), False)
        self._check_weights("The weights after a step with NaN")

    def _check_weights(self, what: str) -> None:
        plain_model = self.plain_model
        if has_adapter(plain_model):
            plain_model = copy.deepcopy(plain_model).merge_and_unload()
        streamed = {name: weight.clone() for name, weight in self.sharder.stream()}
        _assert_close(what, streamed, dict(plain_model.named_parameters()))

    @torch.no_grad()
    def _check_forward_passes(self, what: str, model: PreparedModel, plain_model: Any) -> None:
        """Compare `run`, and then `run_apart` with a different number of forward passes in each rank."""
        one_pass = partial(_loss, sample=self.ranks.rank)
        _assert_close(what, model.run(one_pass), one_pass(plain_model))

        def uneven_passes(lm: Any) -> list[Tensor]:
            return [_loss(lm, sample) for sample in range(2 * self.ranks.rank)]

        _assert_close(f"{what} in unequal numbers", model.run_apart(uneven_passes), uneven_passes(plain_model))

    def _check_resume(self, folder: Path) -> None:
        """Save a checkpoint, take a step that plain torch does not, and load the checkpoint."""
        state = ShardedState(self.sharder)
        files_by_rank = self.ranks.gather(state.save(folder))
        self._backward(sample=7)
        self.sharder.step(_LEARNING_RATE)
        state.load(chain.from_iterable(files_by_rank), updates=3)  # the step with NaN does not count
        self._check_weights("The weights from a checkpoint")

    def _backward(self, sample: int, loss_scale: float = 1.0) -> None:
        loss = self.sharder.policy.run(partial(_loss, sample=sample))
        self.sharder.backward(loss * loss_scale)


def check(name: str, use_cpu: bool = False) -> Iterator[str]:
    """Check the Sharder `name`, and yield a line for each case that passes. A wrong result raises AssertionError."""
    with Ranks(use_cpu, timeout=120) as ranks:
        for case in _CASES:
            with make_sharder(replace(case.options, sharding=name), ranks) as sharder:
                _Comparison(sharder, case.lora).run()
            yield f"Rank {ranks.rank} of {ranks.size} passed: {case.name}"


def main() -> None:
    """Run the check from the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--use_cpu", action="store_true")
    arguments = parser.parse_args()
    disable_progress_bar()
    try:
        for line in check(arguments.name, arguments.use_cpu):
            print(line, flush=True)
    except (UserError, RunError) as error:
        sys.exit(report_error(error))


if __name__ == "__main__":
    main()
