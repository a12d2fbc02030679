"""Which model `python -m algos.export` takes from a folder, and what it writes beside the weights."""

import shutil
from dataclasses import dataclass

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from algos import DPO
from algos.export import export
from sharding import Sharder, UserError
from tests import plain, tiny
from tests.checkpoints.tools import trained

IDS = torch.tensor([[1, 50, 60, 70]])
BEST_IS_EARLY = {"metric_for_best_model": "loss", "load_best_model_at_end": True}


@dataclass(kw_only=True)
class BestAtTwo(DPO):
    def evaluate(self, step):
        return {"loss": abs(step._progress.global_step - 2)}


def logits_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


@pytest.mark.parametrize(
    ("settings", "lora"),
    [
        pytest.param({"max_steps": 3}, True, id="after the last checkpoint"),
        pytest.param({"max_steps": 1, "warmup_steps": 0}, True, id="no checkpoint"),
        pytest.param({"max_steps": 4} | BEST_IS_EARLY, True, id="best"),
        pytest.param({"max_steps": 4} | BEST_IS_EARLY, False, id="best full model"),
    ],
)
def test_a_finished_run_gives_its_final_model(model_dir, tmp_path, settings, lora):
    trained(BestAtTwo(), model_dir, tmp_path / "run", use_peft=lora, learning_rate=0.01, **settings)
    for merge in (False, True):
        folder = tmp_path / f"merge={merge}"
        export(tmp_path / "run", folder, merge=merge)
        torch.testing.assert_close(logits_of(folder), logits_of(tmp_path / "run"), rtol=0, atol=1e-4)
        assert (folder / "adapter_config.json").exists() == (lora and not merge)
        assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE
        assert not {"metrics.jsonl", "config.yaml"} & {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("safetensors", [True, False])
def test_an_adapter_from_peft_merges_and_gets_its_bases_tokenizer(model_dir, tmp_path, safetensors):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), config)
    model.save_pretrained(tmp_path / "adapter", safe_serialization=safetensors)
    for merge in (False, True):
        export(tmp_path / "adapter", tmp_path / f"merge={merge}", merge=merge)
        torch.testing.assert_close(logits_of(tmp_path / f"merge={merge}"), model(IDS).logits, rtol=0, atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "merge=True").chat_template == tiny.TEMPLATE


def test_a_final_model_in_several_files_is_cast(run, tmp_path):
    found = run(DPO())
    for path in found.output_dir.glob("*.safetensors"):
        path.unlink()
    found.model.save_pretrained(found.output_dir, max_shard_size="50KB")
    export(found.output_dir, tmp_path / "cast", dtype="bfloat16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "cast/model.safetensors").values()} == {torch.bfloat16}
    assert torch.equal(plain.weights(AutoModelForCausalLM.from_pretrained(tmp_path / "cast")), found.weights.bfloat16())


def test_a_model_from_before_the_run_was_made_longer_is_not_taken_for_its_result(model_dir, tmp_path, caplog):
    def collect(self, step):
        if step.number == 5:
            raise KeyError("stop")
        return step.rows

    trained(DPO(), model_dir, tmp_path / "run", max_steps=2)
    stopping = dataclass(kw_only=True)(type("DPO", (DPO,), {"collect": collect}))()
    with pytest.raises(KeyError, match="stop"):
        trained(stopping, model_dir, tmp_path / "run", resume_from_checkpoint=True)
    export(tmp_path / "run", tmp_path / "newest")
    export(tmp_path / "run/checkpoint-4", tmp_path / "named")
    assert torch.equal(logits_of(tmp_path / "newest"), logits_of(tmp_path / "named"))
    assert "has not finished" in caplog.text

    trained(DPO(), model_dir, tmp_path / "run", resume_from_checkpoint=True)
    export(tmp_path / "run", tmp_path / "final")
    assert torch.equal(logits_of(tmp_path / "final"), logits_of(tmp_path / "run"))


@pytest.mark.parametrize("lora", [False, True])
def test_a_folder_without_a_readable_model_is_refused(run, tmp_path, lora):
    folder = run(DPO(), use_peft=lora, model=tiny.make_model()).output_dir
    [weights] = folder.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="Cannot read the weights"):
        export(folder, tmp_path / "out")
    weights.unlink()
    with pytest.raises(UserError, match="holds no model, adapter or checkpoint"):
        export(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_the_generation_config_is_the_policys_in_every_output(model_dir, tmp_path, monkeypatch, lora):
    load_policy = Sharder.load_policy

    def load_and_add_an_end_token(self, source):
        load_policy(self, source)
        self.policy.lm.generation_config.eos_token_id = [*tiny.END_TOKENS, 7]

    with monkeypatch.context() as patch:
        patch.setattr(Sharder, "load_policy", load_and_add_an_end_token)
        trained(BestAtTwo(), model_dir, tmp_path / "run", use_peft=lora, max_steps=3, **BEST_IS_EARLY)
    trained(DPO(), tmp_path / "run", tmp_path / "continued", max_steps=1)

    folders = [tmp_path / "run", tmp_path / "run/checkpoint-2", tmp_path / "continued"]
    for source in folders[:2]:
        for merge in (False, True):
            folders.append(tmp_path / f"{source.name}, merge={merge}")
            export(source, folders[-1], merge=merge)
    for folder in folders:
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [*tiny.END_TOKENS, 7], folder


def test_an_adapter_exports_without_its_base(model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "base")
    trained(DPO(), tmp_path / "base", tmp_path / "run", max_steps=2, use_peft=True)
    shutil.rmtree(tmp_path / "base")
    expected = load_file(tmp_path / "run/adapter_model.safetensors")
    for source in (tmp_path / "run", tmp_path / "run/checkpoint-2"):
        export(source, tmp_path / f"from {source.name}")
        torch.testing.assert_close(load_file(tmp_path / f"from {source.name}/adapter_model.safetensors"), expected)
        with pytest.raises(UserError, match=str(tmp_path / "base")):
            export(source, tmp_path / "merged", merge=True)


def test_an_adapter_with_replicated_layers_is_not_merged(model_dir, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj"], layer_replication=[[0, 2], [1, 2]])
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="layer_replication"):
        export(tmp_path / "adapter", tmp_path / "merged", merge=True)
    assert not (tmp_path / "merged").exists()
