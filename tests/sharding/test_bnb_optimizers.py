"""8-bit and paged AdamW: the update is that of transformers' Trainer, and a resume is exact."""

import logging

import pytest
import torch
from transformers import Trainer, TrainingArguments

from algos import DPO
from sharding import (
    ModelSize,
    RankLoad,
    Ranks,
    ShardedState,
    SharderOptions,
    ShardingLayout,
    UserError,
    estimate_memory,
    make_sharder,
)
from tests import plain, tiny
from tests.checkpoints.tools import outcome, trained

pytest.importorskip("bitsandbytes")

NAMES = ["adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"]
# bitsandbytes quantizes the moments of a weight from 4,096 values, and pages them from 100,000.
WIDE = {"intermediate_size": 3200, "num_hidden_layers": 1}
RATE = 1e-3


def loss_of(lm, step):
    ids = torch.randint(3, tiny.VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(step)).to(lm.device)
    return lm(input_ids=ids, labels=ids, use_cache=False).loss


def sharder_with(optim, ranks):
    options = SharderOptions(optim=optim, weight_decay=0.1, adam_epsilon=1e-4, bf16=False, fast_kernels=False)
    sharder = make_sharder(options, ranks)
    sharder.load_policy(tiny.make_model(**WIDE))
    return sharder


def take_steps(sharder, steps):
    for step in steps:
        sharder.backward(sharder.policy.run(lambda lm, step=step: loss_of(lm, step)))
        sharder.step(RATE)


def trainers_optimizer(model, optim, folder):
    settings = {"learning_rate": RATE, "weight_decay": 0.1, "adam_epsilon": 1e-4, "report_to": "none"}
    arguments = TrainingArguments(folder, optim=optim, use_cpu=model.device.type == "cpu", **settings)
    return Trainer(model, arguments).create_optimizer()


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("use_cpu", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("optim", NAMES)
def test_the_update_is_the_trainers_and_the_state_is_restored_exactly(tmp_path, optim, use_cpu):
    with Ranks(use_cpu) as ranks, sharder_with(optim, ranks) as sharder, sharder_with(optim, ranks) as resumed:
        take_steps(sharder, range(2))
        ShardedState(resumed).load(ShardedState(sharder).save(tmp_path), updates=2)
        for weight, twin in zip(sharder.policy.lm.parameters(), resumed.policy.lm.parameters(), strict=True):
            assert torch.equal(weight, twin)
        # Both get the same gradients, as a GPU's backward pass need not repeat to the bit.
        for step in range(2, 4):
            sharder.backward(sharder.policy.run(lambda lm, step=step: loss_of(lm, step)))
            for weight, twin in zip(sharder.policy.lm.parameters(), resumed.policy.lm.parameters(), strict=True):
                twin.grad = weight.grad.clone()
            sharder.step(RATE)
            resumed.step(RATE)
        found = plain.weights(sharder.policy.lm)
        assert torch.equal(plain.weights(resumed.policy.lm), found)

        state = sharder.optimizer.state[sharder.policy.lm.model.layers[0].mlp.up_proj.weight]
        moment = state["state1"] if "state1" in state else state["exp_avg"]
        assert moment.dtype == (torch.uint8 if "8bit" in optim else torch.float32)
        assert getattr(moment, "is_paged", False) == ("paged" in optim and ranks.device.type == "cuda")

    model = tiny.make_model(**WIDE).to(found.device)
    start = plain.weights(model)
    optimizer = trainers_optimizer(model, optim, tmp_path / "trainer")
    for step in range(4):
        loss_of(model, step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert plain.relative_error(found - start, plain.weights(model) - start) < 2e-3


def test_a_run_with_8_bit_moments_resumes_exactly(saved_model, tmp_path):
    model = saved_model(intermediate_size=200)
    trained(DPO(), model, tmp_path / "whole", optim="adamw_8bit", max_steps=4)
    checkpoint = tmp_path / "whole/checkpoint-2"
    trained(DPO(), model, tmp_path / "resumed", optim="adamw_8bit", max_steps=4, resume_from_checkpoint=checkpoint)
    assert outcome(tmp_path / "resumed")["weights"] == outcome(tmp_path / "whole")["weights"]


def test_two_ranks_choose_ddp_for_8_bit_moments_and_resume_exactly(two_ranks, saved_model, tmp_path):
    model = saved_model(intermediate_size=200)
    for name, checkpoint in (("whole", None), ("resumed", tmp_path / "whole/checkpoint-2")):
        settings = {"optim": "adamw_8bit", "max_steps": 3, "resume_from_checkpoint": checkpoint}
        two_ranks(lambda name=name, settings=settings: trained(DPO(), model, tmp_path / name, **settings).metrics)
    assert outcome(tmp_path / "resumed")["weights"] == outcome(tmp_path / "whole")["weights"]


@pytest.mark.parametrize("sharding", ["fsdp2", "zero1", "zero3"])
def test_a_sharded_optimizer_refuses_8_bits(run, sharding):
    with pytest.raises(UserError, match=f"paged_adamw_8bit does not work with --sharding {sharding}"):
        run(DPO(), optim="paged_adamw_8bit", sharding=sharding)


def test_a_cpu_says_that_it_does_not_page(run, model_dir, caplog):
    with caplog.at_level(logging.WARNING):
        paged = run(DPO(), model=model_dir, optim="paged_adamw_32bit", load_in_4bit=True)
    assert "Paging has no effect on a CPU, so --optim paged_adamw_32bit runs as adamw." in caplog.text
    unpaged = run(DPO(), model=model_dir, optim="adamw", load_in_4bit=True)
    assert outcome(paged.output_dir) == outcome(unpaged.output_dir)


@pytest.mark.parametrize("optim", NAMES)
def test_the_memory_estimate_has_the_size_of_the_state(optim):
    with Ranks(use_cpu=True) as ranks, sharder_with(optim, ranks) as sharder:
        take_steps(sharder, [0])
        load = RankLoad(tokens=1, scored_tokens=1, checkpointing=False)
        estimate = estimate_memory(ModelSize.of(tiny.make_config(**WIDE)), None, ShardingLayout.of(sharder), load)
        tensors = {value for state in sharder.optimizer.state.values() for value in state.values()}
    assert estimate.optimizer == pytest.approx(sum(x.nbytes for x in tensors if torch.is_tensor(x)), rel=0.04)
