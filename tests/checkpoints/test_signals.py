"""A signal is taken within a decode step or a micro-batch, and the resume is still the unbroken run."""

import os
import signal
import time
from dataclasses import dataclass

import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

from algos import GRPO
from tests import tiny
from tests.checkpoints.tools import outcome, steps_kept, trained
from tests.sharding.layouts import deepspeed_json

# So small that each rank has many decode steps and micro-batches.
SETTINGS = {"max_sequences_in_flight": 2, "max_tokens_per_microbatch": 16, "max_steps": 2, "save_steps": 0}
SETTINGS |= {"eval_fraction": 0, "eval_steps": None, "prompts_per_step": 2, "resume_from_checkpoint": True}
FLAGS = {"beta": 0.1, "num_generations": 4, "max_completion_length": 3}


def passes_after_a_signal(model_dir, folder, step=None, phase=None, **settings):
    """Train, with SIGTERM in the first forward pass of `phase` in `step`. Counts the passes after it."""
    now = {"step": 0, "phase": None}
    passes = []

    @dataclass(kw_only=True)
    class Watched(GRPO):
        def collect(self, step):
            now.update(step=step.number, phase="sampling")
            groups = super().collect(step)
            now.update(phase="reference")
            return groups

        def loss(self, batch):
            now.update(phase="update")
            return super().loss(batch)

    def count(module, _):
        is_due = now == {"step": step, "phase": phase}
        if type(module).__name__ == "LlamaRotaryEmbedding" and (is_due or passes):
            if not passes:
                os.kill(os.getpid(), signal.SIGTERM)
            passes.append(1)

    with register_module_forward_pre_hook(count):
        try:
            trained(Watched(**FLAGS), model_dir, folder, **SETTINGS | settings)
        except KeyboardInterrupt:
            return len(passes) - 1


@pytest.mark.parametrize(
    ("sharding", "phases", "more"),
    [
        ("ddp", ["sampling", "update"], {}),
        ("fsdp2", ["sampling", "reference", "update"], {"gather_for_generation": False}),
        ("zero3", ["update"], {}),
        # A micro-batch for each completion, so the run stops while a kept prompt waits for its backward pass.
        ("fsdp2", ["update"], {"max_tokens_per_microbatch": 1}),
        ("zero3", ["update"], {"max_tokens_per_microbatch": 1}),
        ("ddp", ["update"], {"max_tokens_per_microbatch": 1, "sequence_parallel_size": 2}),
    ],
    ids=["ddp", "fsdp2", "zero3", "fsdp2-kept", "zero3-kept", "ddp-sequence-parallel"],
)
def test_two_ranks_make_no_further_pass_and_resume_exactly(two_ranks, model_dir, tmp_path, sharding, phases, more):
    settings = more | {"sharding": sharding, "deepspeed": deepspeed_json(tmp_path, 3) if sharding == "zero3" else None}

    settings["max_steps"] = len(phases) + 1

    def train(folder, *when):
        return two_ranks(lambda: passes_after_a_signal(model_dir, tmp_path / folder, *when, **settings))

    for step, phase in enumerate(phases, 2):
        # The reference's first pass is a kept prompt's. The micro-batch that it belongs to is finished.
        assert train("broken", step, phase) == [1 if phase == "reference" else 0] * 2
        assert steps_kept(tmp_path / "broken")[-1] == step - 1
    assert train("broken") == train("whole") == [None, None]
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_signal_to_a_rank_that_waits_reaches_one_that_is_busy(two_ranks, model_dir, tmp_path):
    """Rank 0's reward never returns. It sends the signal to rank 1, which has scored its own rows."""

    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == 1 and os.environ["CUDA_VISIBLE_DEVICES"] == "first":
            (tmp_path / f"hung-{os.getpid()}").touch()
            time.sleep(0.5)
            os.kill(int((tmp_path / "1").read_text()), signal.SIGTERM)
            time.sleep(1e6)
        return [len(ids) for ids in completion_ids]

    def work():
        (tmp_path / os.environ["RANK"]).write_text(str(os.getpid()))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="SIGTERM"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "first,second")  # by which a worker knows its rank
            trained(GRPO(**FLAGS), model_dir, tmp_path / "run", reward_funcs=[reward], reward_timeout=20, **SETTINGS)

    two_ranks(work)
    assert steps_kept(tmp_path / "run") == [1]
    assert len(list(tmp_path.glob("hung-*"))) == 1  # the call was given up, and did not run out of time


def test_a_signal_ends_the_wait_for_a_reward_that_is_down(model_dir, tmp_path):
    calls = []

    def judge(completion_ids, trainer_state):
        if trainer_state.global_step == 0:
            return tiny.spread_reward(completion_ids)
        calls.append(1)
        if len(calls) == 3:  # the batch, a row, and a completion
            os.kill(os.getpid(), signal.SIGTERM)
        raise ConnectionRefusedError

    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        trained(GRPO(**FLAGS), model_dir, tmp_path, reward_funcs=[judge], **SETTINGS)
    assert (len(calls), steps_kept(tmp_path)) == (3, [1])
