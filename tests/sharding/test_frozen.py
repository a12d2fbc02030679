"""Every kind of reference, and a reward model, through the one function and under every Sharder."""

import math
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from algos import DPO, GRPO
from sharding import UserError
from sharding.backends.registry import make_sharder
from sharding.distributed.ranks import Ranks
from sharding.options import SharderOptions
from tests import plain, tiny
from tests.sharding.layouts import SHARDERS, SPLIT, deepspeed_json, share_held

MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}


@pytest.fixture(scope="module")
def adapter(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("sharding", [*SHARDERS, "zero1"])
def test_precomputed_log_probs_change_nothing(on_ranks, alone, sharding):
    settings = {"eval_dataset": tiny.PAIRS[:3]}
    on_ranks(DPO(precompute_ref_log_probs=True), sharding=sharding, **settings).assert_same(alone(DPO(), **settings))


@pytest.mark.parametrize("sharding", SHARDERS)
def test_a_trained_adapter_is_its_own_reference(same_as_alone, adapter, sharding):
    losses = [row["loss"] for row in same_as_alone(DPO(), model=adapter, sharding=sharding).metrics]
    assert losses[0] == pytest.approx(math.log(2))
    assert losses[1] < losses[0] - 1e-3


@pytest.mark.parametrize("sharding", SPLIT)
def test_a_reference_of_another_architecture(same_as_alone, saved_model, sharding):
    found = same_as_alone(GRPO(beta=0.1, num_generations=2), ref_model=saved_model("gpt2"), sharding=sharding)
    assert found.metrics[0]["kl"] > 0.1
    assert [rank["reference"] for rank in found.held] == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", ["fsdp2", "zero2", "zero3"])
def test_a_moving_reference_equals_one_process(same_as_alone, alone, sharding, lora):
    found = same_as_alone(DPO(), sharding=sharding, use_peft=lora, **MOVING)
    assert found.metrics[2]["loss"] > alone(DPO(), use_peft=lora).metrics[2]["loss"] + 1e-3


def dpo_loss(policy, reference, tokenizer):
    losses = []
    for row in tiny.PAIRS[:3]:
        prompt = tokenizer.encode(row["prompt"])
        chosen, rejected = (
            (plain.logps(policy, prompt, ids) - plain.logps(reference, prompt, ids)).sum()
            for side in ("chosen", "rejected")
            for ids in [[*tokenizer.encode(row[side], add_special_tokens=False), tiny.EOS]]
        )
        losses.append(-torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)))
    return torch.stack(losses).mean().item()


@pytest.mark.parametrize("seed", [None, 1], ids=["the start", "ref_model"])
def test_the_reference_moves_as_in_plain_torch(run, tokenizer, seed):
    settings = {"dataset": tiny.PAIRS[:3], "prompt_format": "plain", "learning_rate": 0.01}
    reference = tiny.make_model(seed=seed or 0)
    settings["ref_model"] = reference if seed else None
    first, second = (row["loss"] for row in run(DPO(), max_steps=2, **settings, **MOVING).metrics)
    assert first == pytest.approx(dpo_loss(tiny.make_model(), reference, tokenizer), rel=1e-4)
    policy = run(DPO(), **settings).model
    for old, new in zip(reference.parameters(), policy.parameters(), strict=True):
        old.data = 0.7 * old.data + 0.3 * new.data
    assert second == pytest.approx(dpo_loss(policy, reference, tokenizer), rel=1e-4)


@pytest.mark.parametrize("sharding", SPLIT)
def test_a_classifier_is_sharded_frozen_and_in_eval_mode(two_ranks, model_dir, tmp_path, sharding):
    config = AutoConfig.for_model(
        "distilbert", vocab_size=50, dim=16, hidden_dim=24, n_layers=2, n_heads=2, dropout=0.5
    )
    classifier, ids = AutoModelForSequenceClassification.from_config(config).eval(), [[5, 6, 7]]
    classifier.save_pretrained(tmp_path)
    json = deepspeed_json(tmp_path, 3) if sharding == "zero3" else None

    def work():
        options = SharderOptions(sharding=sharding, gradient_checkpointing=True, deepspeed=json)
        with Ranks() as ranks, closing(make_sharder(options, ranks)) as sharder, torch.no_grad():
            sharder.load_policy(str(model_dir))
            model = sharder.frozen(str(tmp_path), AutoModelForSequenceClassification)
            logits = model.run(lambda lm: lm(torch.tensor(ids)).logits)
            assert not any(weight.requires_grad for weight in model.module.parameters())
            assert not any(part.training or "forward" in vars(part) for part in model.module.modules())
            return logits.tolist(), share_held(model)

    for logits, share in two_ranks(work):
        torch.testing.assert_close(torch.tensor(logits), classifier(torch.tensor(ids)).logits)
        assert share == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ref_model": tiny.make_model(vocab_size=100)}, "another vocabulary"),
        ({"ref_model": tiny.make_model(max_position_embeddings=8)}, "takes 8 tokens"),
        ({"ref_model": tiny.make_model("gpt2"), "sync_ref_model": True}, "one architecture"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "Drop one"),
        ({"ref_model": 3}, "--ref_model must be"),
    ],
)
def test_a_reference_that_cannot_serve_is_refused(run, settings, message):
    with pytest.raises(UserError, match=message):
        run(DPO(), **settings)
