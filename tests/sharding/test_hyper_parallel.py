"""The example Sharder on HyperParallel, which is not on PyPI. docs/plug-ins.md says how to get it."""

from contextlib import closing
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO, RewardModel
from rollout.logprobs.kept_prompt import KeptPrompt
from sharding import UserError
from sharding.conformance import check
from tests import plain, tiny
from tests.ranks import Pool
from tests.sharding.layouts import job

pytestmark = pytest.mark.skipif(find_spec("hyper_parallel") is None, reason="hyper_parallel cannot be imported")

HYPER = "examples.hyper_parallel_sharder:HyperParallel"
ONLINE = GRPO(beta=0.1, num_generations=3)
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Ranks of their own, as importing HyperParallel patches torch."""
    with closing(Pool(2, tmp_path_factory)) as pool:
        yield pool


def plain_dpo_loss(policy, reference, tokenizer, rows):
    losses = []
    for row in rows:
        prompt = tokenizer.encode(row["prompt"])
        log_ratios = []
        for side in ("chosen", "rejected"):
            ids = [*tokenizer.encode(row[side], add_special_tokens=False), tiny.EOS]
            log_ratios.append((plain.logps(policy, prompt, ids) - plain.logps(reference, prompt, ids).detach()).sum())
        losses.append(-torch.nn.functional.logsigmoid(0.1 * (log_ratios[0] - log_ratios[1])))
    return torch.stack(losses).mean()


def test_it_conforms(ranks):
    passed = ranks(lambda: list(check(HYPER)))
    assert len(passed[0]) == len(passed[1]) >= 3


def test_dpo_with_a_sharded_reference_equals_plain_torch(on_ranks, ranks, tokenizer):
    rows = tiny.PAIRS[:3]
    sgd = {"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    found = on_ranks(DPO(), ranks, sharding=HYPER, dataset=rows, prompt_format="plain", weight_decay=0, **sgd)
    assert [(rank["policy"], rank["reference"]) for rank in found.held] == [(0.5, 0.5)] * 2

    policy = tiny.make_model()
    reference = tiny.make_model()
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        plain_dpo_loss(policy, reference, tokenizer, rows).backward()
        optimizer.step()
    start = plain.weights(reference)
    update = plain.weights(AutoModelForCausalLM.from_pretrained(found.folder)) - start
    assert plain.relative_error(update, plain.weights(policy) - start) < 1e-4


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (ONLINE, {"gradient_checkpointing": True, "offload_frozen_models": True}),
        (ONLINE, {"use_peft": True, "gather_for_generation": False}),
        (DPO(), {"lora_r": 3, **MOVING}),  # lora_A has 3 rows
        (RewardModel(), {}),  # its head has 1
    ],
    ids=["checkpointing", "lora", "uneven adapter", "scalar head"],
)
def test_it_equals_one_process(same_as_alone, ranks, algorithm, settings):
    found = same_as_alone(algorithm, ranks, sharding=HYPER, max_steps=2, **settings)
    assert all(rank["policy"] < 0.55 for rank in found.held)


@pytest.mark.parametrize("sequence_size", [1, 2])
@pytest.mark.parametrize("settings", [{}, {"use_peft": True, "gradient_checkpointing": True}], ids=["full", "lora"])
def test_kept_prompts_and_sequence_parallelism(on_ranks, alone, ranks, settings, sequence_size):
    settings = settings | {"max_steps": 2}

    def counting_kept_prompts(work):
        def counted():
            with patch.object(KeptPrompt, "finish", autospec=True, side_effect=KeptPrompt.finish) as finish:
                return work() | {"kept_prompts": finish.call_count}

        return ranks(counted)

    layout = {"sharding": HYPER, "sequence_parallel_size": sequence_size, "max_tokens_per_microbatch": 12}
    found = on_ranks(ONLINE, counting_kept_prompts, **layout, **settings)
    assert all(rank["kept_prompts"] for rank in found.held)
    found.assert_same(alone(ONLINE, max_tokens_per_microbatch=4096, **settings))


@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bf16"])
def test_a_resume_is_bit_exact_with_a_replicated_embedding(on_ranks, alone, ranks, saved_model, bf16):
    model = saved_model(vocab_size=tiny.VOCABULARY | 1, tie_word_embeddings=True)
    settings = {"model": model, "bf16": bf16, "save_steps": 1, **MOVING}
    whole = on_ranks(DPO(), ranks, sharding=HYPER, **settings)
    assert all(0.5 < rank["policy"] < 1 for rank in whole.held)

    checkpoint = whole.folder / "checkpoint-1"
    on_ranks(DPO(), ranks, sharding=HYPER, resume_from_checkpoint=checkpoint, **settings).assert_same(whole, within=0)
    if not bf16:
        whole.assert_same(alone(DPO(), **settings))
        alone(DPO(), resume_from_checkpoint=checkpoint, **settings).assert_same(whole)


def test_bf16_is_the_arithmetic_of_one_process(on_ranks, alone, ranks):
    settings = {"optim": "sgd", "learning_rate": 0.01, "max_steps": 1, "max_tokens_per_microbatch": 1}
    found = on_ranks(DPO(), ranks, sharding=HYPER, bf16=True, **settings).weights

    def gap(bf16):
        expected = alone(DPO(), bf16=bf16, **settings).weights
        return max((found[name] - weight).abs().max() for name, weight in expected.items())

    assert gap(bf16=True) < gap(bf16=False) / 3


def test_what_it_cannot_do_is_refused(on_ranks, ranks, model_dir, tmp_path, tmp_path_factory):
    for error in ranks.outcomes(job(DPO(), model_dir, tmp_path / "out", sharding=HYPER, cpu_offload=True)):
        assert isinstance(error, UserError)
        assert "--cpu_offload does not work" in str(error)
    with closing(Pool(1, tmp_path_factory)) as one, pytest.raises(UserError, match="no gradients on one rank"):
        on_ranks(DPO(), one, sharding=HYPER)
