"""What a run does with the model it is given: its settings, its precision, its reference and its adapter."""

import json
import math
import weakref
from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from algos import DPO, GRPO, ReMax
from sharding import Sharder, UserError
from tests import plain, tiny

IDS = torch.tensor([[1, 50, 60, 70]])


def collected(run, **settings):
    """The completions of a GRPO run, with the log-probs that the sampler, policy and reference gave them."""
    completions = []

    @dataclass(kw_only=True)
    class Spy(GRPO):
        def collect(self, step):
            groups = super().collect(step)
            completions.extend(completion for group in groups for completion in group.completions)
            return groups

    return completions, run(Spy(beta=0.1), **settings)


def test_sampler_policy_and_reference_all_use_the_temperature(run):
    model = tiny.make_model("phi")
    with torch.no_grad():
        model.lm_head.weight.zero_()
        model.lm_head.bias.fill_(-1e4)[[50, 51]] = torch.tensor([0.0, 1.0])
    completions, _ = collected(run, model=model, temperature=0.5)
    assert {token for completion in completions for token in completion.ids} == {50, 51}
    for completion in completions:
        expected = [{50: -2.1269, 51: -0.1269}[token] for token in completion.ids]
        for logps in (completion.sampling_logps, completion.old_logps.tolist(), completion.ref_logps.tolist()):
            assert logps == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("setting", [{"min_p": 1.0}, {"top_k": 1}, {"suppress_tokens": list(range(3, 300))}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_models_generation_settings_do_not_reach_training_and_are_saved(run, kind, setting):
    model = tiny.make_model(kind)
    [(name, value)] = setting.items()
    setattr(model.generation_config, name, value)
    found = run(GRPO(), model=model)
    assert found.samples == run(GRPO(), model=tiny.make_model(kind)).samples
    assert getattr(AutoModelForCausalLM.from_pretrained(found.output_dir).generation_config, name) == value


def test_with_top_k_and_unchanged_weights_the_ratio_is_one(run):
    completions, found = collected(run, top_k=2, num_iterations=2, max_steps=2, learning_rate=0, epsilon=1e-5)
    for completion in completions:
        assert completion.sampling_logps == pytest.approx(completion.old_logps.tolist(), abs=1e-4)
    assert [row["clip_ratio/region_mean"] for row in found.metrics] == [0, 0]
    assert found.metrics[1]["grad_norm"] == found.metrics[0]["grad_norm"] > 0


def assert_starts_at_its_reference(run, make, **settings):
    dpo = run(DPO(), model=make(), max_steps=2, learning_rate=0.05, prompts_per_step=6, **settings).metrics
    grpo = run(GRPO(beta=0.1), model=make(), max_steps=2, learning_rate=0.05, **settings).metrics
    assert (dpo[0]["loss"], grpo[0]["kl"]) == (pytest.approx(math.log(2), abs=1e-6), pytest.approx(0, abs=1e-9))
    assert dpo[1]["loss"] < dpo[0]["loss"]  # the reference stays behind
    assert grpo[1]["kl"] > 1e-7


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_is_off(run, recompute):
    def make():
        return tiny.make_model("gpt2", resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1).train()

    assert_starts_at_its_reference(run, make, gradient_checkpointing=recompute)


def test_the_trainer_gets_the_samplers_ids_and_not_their_text(run, tokenizer):
    completions, found = collected(run)
    assert all(sample["prompt_ids"].count(tiny.BOS) == 1 for sample in found.samples)
    assert any(
        tokenizer.encode(c.text, add_special_tokens=False) != c.ids[: -1 if c.finished else None] for c in completions
    )
    for completion in completions:
        assert completion.old_logps.tolist() == pytest.approx(completion.sampling_logps, abs=1e-4)


def test_with_pad_equal_to_eos_the_end_token_is_trained_on_and_the_whole_prompt_is_read(run):
    def make():
        model = tiny.make_model("phi", pad_token_id=tiny.EOS)
        model.generation_config.eos_token_id = [2, 7]
        model.lm_head.weight.data[[2, 7]] = 0.0
        model.lm_head.bias.data[[2, 7]] = 4.5
        return model

    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    found, model = run(GRPO(), model=make(), tokenizer=tokenizer), make()
    assert all(tiny.EOS in sample["prompt_ids"] for sample in found.samples)
    assert {2, 7} <= {sample["completion_ids"][-1] for sample in found.samples}
    terms = [-s["advantage"] * plain.logps(model, s["prompt_ids"], s["completion_ids"]) for s in found.samples]
    found.assert_update(lambda _: torch.cat(terms).mean(), model)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_bf16_checkpoint_moves_at_a_tiny_learning_rate(run, tmp_path, bf16):
    before = tiny.make_model(tie_word_embeddings=True).bfloat16()
    before.save_pretrained(tmp_path / "bf16")
    found = run(DPO(), model=tmp_path / "bf16", optim="adamw", learning_rate=1e-6, bf16=bf16)
    after = AutoModelForCausalLM.from_pretrained(found.output_dir)
    assert after.dtype == torch.float32
    assert (plain.weights(after) != plain.weights(before).float()).float().mean() > 0.99


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_moe", "lfm2"])
@pytest.mark.parametrize("recompute", [False, True])
def test_bf16_compute_keeps_float32_weights_and_stays_near(run, kind, recompute):
    def make():
        return tiny.make_model(kind, initializer_range=0.05)

    exact = run(DPO(), model=make())
    rough = run(DPO(), model=make(), bf16=True, gradient_checkpointing=recompute)
    assert rough.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert (
        1e-4 < plain.relative_error(rough.weights - plain.weights(make()), exact.weights - plain.weights(make())) < 0.1
    )
    for completion in collected(run, model=make(), bf16=True)[0]:
        assert completion.old_logps.tolist() == pytest.approx(completion.sampling_logps, abs=0.05)


@pytest.fixture
def adapter_dir(model_dir, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.3, init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_the_reference_of_a_model_changed_in_memory_is_that_model(run, model_dir):
    def make():
        model = AutoModelForCausalLM.from_pretrained(model_dir)
        model.lm_head.weight.data *= 2
        return model

    assert_starts_at_its_reference(run, make, tokenizer=None)


@pytest.mark.parametrize("form", ["folder", "peft", "transformers"])
def test_the_reference_of_a_trained_adapter_has_that_adapter(run, model_dir, adapter_dir, form):
    make = {
        "folder": lambda: adapter_dir,
        "peft": lambda: PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), adapter_dir),
        "transformers": lambda: AutoModelForCausalLM.from_pretrained(adapter_dir),
    }[form]
    assert_starts_at_its_reference(run, make, tokenizer=None)
    before = load_file(adapter_dir / "adapter_model.safetensors")
    after = load_file(run(DPO(), model=make()).output_dir / "adapter_model.safetensors")
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_an_object_that_got_an_adapter_trains_on(run, model_dir, caplog):
    model = run(DPO(), model=AutoModelForCausalLM.from_pretrained(model_dir), lora_r=4, learning_rate=0.05).model
    assert "Only the adapter is saved" in caplog.text
    before = model(IDS).logits
    found = run(DPO(), model=model, learning_rate=0.05)
    assert found.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert not torch.allclose(model(IDS).logits, before, atol=1e-3)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(found.output_dir)(IDS).logits, model(IDS).logits)


def test_cut_off_weights_are_the_users_fault(run, tmp_path):
    tiny.make_model().save_pretrained(tmp_path / "cut")
    weights = tmp_path / "cut/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="Cannot load a causal language model"):
        run(DPO(), model=tmp_path / "cut")


def test_lora_flags_do_not_pass_unheeded_on_a_trained_adapter(run, adapter_dir, caplog):
    run(DPO(), model=adapter_dir, lora_r=8)
    assert "already has an adapter. Training continues that one, so the LoRA flags have no effect" in caplog.text


@pytest.mark.parametrize("settings", [{"lora_r": 4}, {"use_peft": True, "gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_a_new_adapter_starts_at_the_base(run, kind, settings):
    assert_starts_at_its_reference(run, lambda: tiny.make_model(kind), **settings)


@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"]], ids=str)
@pytest.mark.parametrize("algorithm", [GRPO(), ReMax(), DPO()], ids=type)
def test_an_adapter_leaves_the_base_alone_and_loads_with_from_pretrained(run, model_dir, algorithm, targets):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    base = [(weight, weight.detach().clone()) for weight in model.parameters()]
    found = run(algorithm, model=model, lora_r=4, lora_target_modules=targets, max_steps=2, learning_rate=0.05)
    assert all(torch.equal(now, before) for now, before in base)
    assert json.loads((found.output_dir / "adapter_config.json").read_text())["r"] == 4
    assert not torch.allclose(model(IDS).logits, tiny.make_model()(IDS).logits, atol=1e-3)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(found.output_dir)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_the_output_loads_with_from_pretrained(run, tokenizer, kind, dtype):
    found = run(DPO(), model=tiny.make_model(kind), save_dtype=dtype)
    loaded = AutoModelForCausalLM.from_pretrained(found.output_dir)
    assert (loaded.dtype, found.model.dtype) == (getattr(torch, dtype), torch.float32)
    assert torch.equal(plain.weights(loaded), found.weights.to(loaded.dtype))
    assert loaded.generation_config.eos_token_id == tiny.END_TOKENS
    assert AutoTokenizer.from_pretrained(found.output_dir).chat_template == tokenizer.chat_template


def test_the_callers_model_is_handed_back_with_nothing_attached(run):
    model = run(GRPO(beta=0.1), gradient_checkpointing=True).model
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.fixture
def frozen_models(monkeypatch):
    """Weak references to the models that go through the Sharder's frozen-model function."""
    made, frozen = [], Sharder.frozen

    def spy(self, source):
        model = frozen(self, source)
        made.append(weakref.ref(model.module))
        return model

    monkeypatch.setattr(Sharder, "frozen", spy)
    return made


def test_no_reference_is_copied_without_beta_or_for_a_new_adapter(run, frozen_models):
    run(GRPO())
    run(DPO(), use_peft=True)
    assert frozen_models == []
    run(ReMax(beta=0.1))
    assert len(frozen_models) == 1


def test_precomputing_frees_the_reference_and_changes_nothing(run, frozen_models):
    alive = []

    @dataclass(kw_only=True)
    class Spy(DPO):
        def collect(self, step):
            alive.append(frozen_models[-1]() is not None)
            return super().collect(step)

    settings = {"max_steps": 3, "learning_rate": 0.02, "eval_dataset": tiny.PAIRS[:2], "eval_on_start": False}
    during, ahead = (run(Spy(precompute_ref_log_probs=on), **settings) for on in (False, True))
    assert alive == [True] * 4 + [False] * 4
    torch.testing.assert_close(ahead.weights, during.weights, rtol=0, atol=1e-5)
    assert ahead.metrics[-1]["eval_loss"] == pytest.approx(during.metrics[-1]["eval_loss"], abs=1e-4)


def test_an_algorithm_can_have_a_beta_and_no_reference(run, caplog):
    class WithoutReference(DPO):
        needs_reference = False

    with pytest.warns(UserWarning, match="no effect as WithoutReference uses no reference"):
        run(WithoutReference(), sync_ref_model=True)
    assert "Reference: none." in caplog.text
