"""The fields of peft's LoraConfig: the update is plain peft's, and the adapter is right wherever it goes."""

import json
import math

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO, PPO, RewardModel
from algos.export import export
from sharding import Lora, LoraOptions, ModelSize, Ranks, SharderOptions, UserError, make_sharder
from tests import plain, tiny
from tests.checkpoints.tools import outcome, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, as the tests make and load adapters

IDS = torch.tensor([[1, 50, 60, 70]])
WEIGHTS = "adapter_model.safetensors"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
COMMON = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"]}
TIED = {"tie_word_embeddings": True}
# The model, and the adapter's fields.
CASES = {
    "dora": ({"kind": "qwen2"}, {"use_dora": True, "use_rslora": True}),
    "dora on the embeddings": ({}, {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": (TIED, {"modules_to_save": ["lm_head", "embed_tokens", "o_proj", "norm"]}),
    "tied modules": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "experts": ({"kind": "qwen3_moe"}, {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "biases": ({"kind": "qwen2"}, {"bias": "all", "lora_bias": True, "target_modules": ["q_proj"]}),
    "patterns": ({}, {"rank_pattern": {"up_proj": 4}, "alpha_pattern": {"q_proj": 1}, "layers_to_transform": [1]}),
    "tokens": (TIED, {"trainable_token_indices": [1, 2, 50]}),
    "random": ({}, {"init_lora_weights": False, "target_modules": r".*\.1\..*_proj", "exclude_modules": ["k_proj"]}),
    "blocks": (
        {},
        {"use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["up_proj"], "nblocks": 2}},
    ),
    **{init: ({}, {"init_lora_weights": init}) for init in ("pissa", "olora", "mica", "nora", "orthogonal")},
}


def plain_dpo(folder, fields, tokenizer, steps):
    """`steps` of SGD on a peft model. The reference is that model as it began."""
    base = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(42)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **fields)).eval()

    def margins():
        def logp(row, side):
            answer = [*tokenizer.encode(row[side], add_special_tokens=False), tiny.EOS]
            return plain.logps(model, tokenizer.encode(row["prompt"]), answer).sum()

        return torch.stack([logp(row, "chosen") - logp(row, "rejected") for row in tiny.PAIRS])

    at_start = margins().detach()
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.002)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = -torch.nn.functional.logsigmoid(0.1 * (margins() - at_start)).mean()
        loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_update_is_plain_pefts_and_every_output_holds_it(run, saved_model, tokenizer, tmp_path, case):
    folder = saved_model(**CASES[case][0])
    fields = COMMON | CASES[case][1]
    settings = {"prompts_per_step": 6, "max_steps": 3, "learning_rate": 0.002, "prompt_format": "plain"}
    result = run(DPO(), model=folder, peft_config=LoraConfig(**fields), save_steps=3, **settings)
    expected = plain_dpo(folder, fields, tokenizer, steps=3)
    expected_weights = get_peft_model_state_dict(expected, save_embedding_layers=False)
    torch.testing.assert_close(load_file(result.output_dir / WEIGHTS), expected_weights, rtol=0, atol=2e-6)
    assert result.metrics[-1]["loss"] < result.metrics[0]["loss"] - 2e-5

    export(result.output_dir / "checkpoint-3", tmp_path / "merged", merge=True)
    for loaded in (
        AutoPeftModelForCausalLM.from_pretrained(result.output_dir),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(loaded(IDS).logits, expected(IDS).logits, rtol=0, atol=2e-4)


def test_the_flags_are_the_fields_and_override_them(run, saved_model):
    fields = {"r": 4, "use_dora": True, "alpha_pattern": {"q_proj": 3}, "lora_dropout": 0.1}
    flags = {"lora_r": 2, "use_dora": False, "use_rslora": True, "lora_modules_to_save": ["norm"]}
    flags |= {"lora_target_modules": ["q_proj"], "lora_target_parameters": EXPERTS}
    with pytest.warns(UserWarning, match="lora_dropout 0.1 has no effect: dropout stays off"):
        result = run(DPO(), model=saved_model("qwen3_moe"), peft_config=json.dumps(fields), **flags)
    saved = LoraConfig.from_pretrained(result.output_dir)
    assert (saved.r, saved.lora_alpha, saved.use_dora, saved.use_rslora, saved.lora_dropout) == (2, 32, False, True, 0)
    assert (saved.modules_to_save, saved.alpha_pattern) == (["norm"], {"q_proj": 3})
    assert sorted(saved.target_parameters) == sorted(EXPERTS)


@pytest.mark.parametrize(("algorithm", "head"), [(PPO(), "lm_head"), (RewardModel(), "score")], ids=["ppo", "reward"])
def test_a_model_with_a_scalar_head_takes_the_flags_too(run, model_dir, algorithm, head):
    settings = {"model": model_dir, "use_dora": True, "lora_modules_to_save": [head], "learning_rate": 0.01}
    run(algorithm, check=True, **settings)
    assert run(algorithm, **settings).metrics[0]["grad_norm"] > 0


def test_the_flags_that_made_an_adapter_continue_it(run, model_dir, caplog):
    flags = {"lora_r": 2, "lora_target_modules": ["v_proj", "q_proj"], "use_dora": True, "learning_rate": 0.01}
    first = run(DPO(), model=model_dir, **flags).output_dir
    second = run(DPO(), model=first, **flags | {"learning_rate": 1e-12}).output_dir
    torch.testing.assert_close(load_file(second / WEIGHTS), load_file(first / WEIGHTS))
    assert "no effect" not in caplog.text


def test_a_qlora_recipe_with_an_adapter_as_its_model_continues_it_and_says_so(run, model_dir, caplog):
    first = run(DPO(), model=model_dir, lora_r=2, lora_alpha=2, learning_rate=0.01).output_dir
    settings = {"model": first, "load_in_4bit": True, "max_steps": 2, "learning_rate": 0.01}
    expected = run(DPO(), **settings)
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]  # those that it has
    found = run(DPO(), use_peft=True, lora_r=8, lora_alpha=8, use_rslora=True, lora_target_modules=targets, **settings)
    assert "it keeps use_rslora False, not True; r 2, not 8; lora_alpha 2, not 8." in caplog.text
    assert found.metrics[0]["loss"] == pytest.approx(math.log(2))  # the reference has the adapter too
    assert load_file(found.output_dir / WEIGHTS).keys() == load_file(first / WEIGHTS).keys()
    assert (found.output_dir / WEIGHTS).read_bytes() == (expected.output_dir / WEIGHTS).read_bytes()


@pytest.mark.parametrize(("target", "count"), [(r".*\.1\.mlp\..*_proj", 3), ("q_proj", 2), ("all-linear", 14)])
def test_a_lone_target_that_is_no_name_is_a_pattern_as_in_trl(run, model_dir, target, count):
    result = run(DPO(), model=model_dir, lora_target_modules=[target])
    assert len(load_file(result.output_dir / WEIGHTS)) == 2 * count


def test_a_bias_that_cannot_be_merged_is_explained(run, model_dir, tmp_path):
    result = run(DPO(), model=model_dir, peft_config={"lora_bias": True})
    with pytest.raises(UserError, match="no bias to merge it into"):
        export(result.output_dir, tmp_path / "merged", merge=True)


def test_an_object_keeps_pefts_defaults(run):
    saved = LoraConfig.from_pretrained(run(DPO(), peft_config=LoraConfig()).output_dir)
    assert (saved.r, saved.lora_alpha, saved.target_modules) == (8, 8, {"q_proj", "v_proj"})


def test_config_yaml_holds_the_object_and_resumes_the_run_exactly(model_dir, tmp_path):
    config = LoraConfig(**COMMON, use_dora=True, modules_to_save=["lm_head"], init_lora_weights=False)
    algorithm = GRPO(beta=0.1, num_generations=2, max_completion_length=4)
    trained(algorithm, model_dir, tmp_path / "whole", peft_config=config, max_steps=3)
    stored = yaml.safe_load((tmp_path / "whole/config.yaml").read_text())["peft_config"]
    assert LoraConfig(**stored) == config

    resume = {"max_steps": 3, "resume_from_checkpoint": tmp_path / "whole/checkpoint-2"}
    trained(algorithm, model_dir, tmp_path / "resumed", peft_config=stored, **resume)
    assert outcome(tmp_path / "resumed")["weights"] == outcome(tmp_path / "whole")["weights"]
    with pytest.raises(UserError, match="use_rslora"):
        trained(algorithm, model_dir, tmp_path / "changed", peft_config=stored, use_rslora=True, **resume)


@pytest.mark.parametrize("quantization", [{}, {"bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": True}], ids=str)
def test_dora_on_4_bits_streams_what_it_computes(saved_model, quantization):
    lora = Lora(2, settings={"use_dora": True, "modules_to_save": ["lm_head"]})
    with Ranks(use_cpu=True) as ranks:
        sharder = make_sharder(SharderOptions(lora=lora, load_in_4bit=True, **quantization), ranks)
        sharder.load_policy(str(saved_model("qwen2")))
        for weight in sharder.policy.parts(trainable=True).values():
            weight += 0.1 * torch.randn_like(weight)
        merged = tiny.make_model("qwen2", seed=1)
        merged.load_state_dict(dict(sharder.stream()))
        expected = sharder.policy.run(lambda lm: lm(IDS).logits)
    torch.testing.assert_close(merged(IDS).logits, expected, rtol=0, atol=2e-4)
    state = sharder.policy.lm.model.layers[0].mlp.up_proj.base_layer.weight.quant_state
    assert (state.quant_type, state.nested) == (("fp4", True) if quantization else ("nf4", False))


@pytest.mark.parametrize("case", ["dora", "saved modules", "experts", "patterns", "pissa"])
def test_the_estimate_counts_what_peft_trains_and_vllm_gets_it_merged(case):
    model, fields = CASES[case]
    lora = LoraOptions(peft_config=COMMON | fields).adapter(load_in_4bit=False)
    expected, _ = get_peft_model(tiny.make_model(**model), LoraConfig(**COMMON | fields)).get_nb_trainable_parameters()
    assert ModelSize.of(tiny.make_config(**model), lora).trained == expected
    assert not tiny.prepared(tiny.make_model(**model), lora=lora).adapter_layout.is_plain


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_config": IA3Config()}, "of the type IA3"),
        ({"peft_config": "dora"}, "must be a JSON object"),
        ({"peft_config": {"use_dorra": True}}, "Did you mean use_dora"),
        ({"peft_config": {"use_dora": "false"}}, "true or false"),
        ({"peft_config": {"modules_to_save": "lm_head"}}, "a list of names"),
        ({"peft_config": {"r": 0}}, "at least 1"),
        ({"peft_config": {"bias": "some"}}, "one of none, all, lora_only"),
        ({"peft_config": {"init_lora_weights": "eva"}}, "a pass over data"),
        ({"peft_config": {"layer_replication": [[0, 2]]}}, "changes the architecture"),
        ({"peft_config": {"init_lora_weights": "pissa"}, "load_in_4bit": True}, "unsharded and unquantized"),
        ({"lora_target_modules": ["*_proj"]}, "Cannot add LoRA: nothing to repeat"),
        ({"lora_target_modules": [".*_prj"]}, "not found in the base model"),
        ({"peft_config": {"rank_pattern": 3}}, "Cannot add LoRA"),
        ({"lora_modules_to_save": ["lm_head", "embedding"]}, "no module 'embedding'. Check --lora_modules_to_save"),
        ({"lora_target_parameters": EXPERTS}, "no weight 'mlp.experts.gate_up_proj'"),
        ({"lora_target_parameters": EXPERTS, "use_dora": True}, "no DoRA for"),
    ],
)
def test_an_adapter_that_cannot_be_made_is_refused_without_weights(run, model_dir, settings, message):
    with pytest.raises(UserError, match=message):
        run(DPO(), model=model_dir, check=True, **settings)
