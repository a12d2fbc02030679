"""`--check` refuses what the run would refuse before its first step, and passes what it would take."""

import json
import shutil
from dataclasses import dataclass
from importlib.util import find_spec

import pytest
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO, ReMax
from sharding import UserError
from tests import tiny


@dataclass(kw_only=True)
class WithOwnMetric(DPO):
    def loss(self, batch):
        return super().loss(batch) | {"own": batch.logps.sum()}


def logs_a_metric(completions, log_metric):
    log_metric("checked", 1.0)
    return [len(text) for text in completions]


@pytest.mark.parametrize(
    ("algorithm", "rewards"),
    [(DPO(), None), (WithOwnMetric(), None), (GRPO(num_generations=2), [logs_a_metric]), (ReMax(), [logs_a_metric])],
    ids=["dpo", "own", "grpo", "remax"],
)
def test_a_mistyped_metric_is_refused_with_those_that_an_evaluation_gives(run, algorithm, rewards):
    settings = {"eval_fraction": 0.4} | ({"reward_funcs": rewards} if rewards else {})
    logged = {name for row in run(algorithm, **settings).metrics for name in row if name.startswith("eval_")}

    typo = "eval_rewrad" if rewards else "eval_lsos"
    with pytest.raises(UserError, match="--metric_for_best_model must be one of") as refusal:
        run(algorithm, check=True, metric_for_best_model=typo, **settings)
    assert set(str(refusal.value).partition(": ")[2].removesuffix(".").split(", ")) >= logged
    run(algorithm, check=True, metric_for_best_model=min(logged), **settings)


def test_a_metric_that_a_reward_logs_only_for_some_samples_gets_a_warning(run, caplog):
    def logs_rarely(completions, log_metric):
        if "rare" in completions:
            log_metric("unparsed", 1.0)
        return [0] * len(completions)

    run(GRPO(), check=True, reward_funcs=[logs_rarely], eval_fraction=0.4, metric_for_best_model="unparsed")
    assert "did not give --metric_for_best_model unparsed" in caplog.text


def test_an_evaluation_that_fails_on_made_up_samples_does_not_fail_the_check(run, caplog):
    @dataclass(kw_only=True)
    class Picky(GRPO):
        def evaluate(self, step):
            return {"best": max(reward for group in self.collect(step) for reward in group.rewards if reward > 1)}

    run(Picky(), check=True, eval_fraction=0.4, metric_for_best_model="best")
    assert "--metric_for_best_model is not checked" in caplog.text


def test_a_server_needs_its_address(run):
    with pytest.raises(UserError, match="needs --vllm_server_base_url"):
        run(GRPO(), check=True, rollout="vllm-server")


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_vllm_has_to_be_installed(run):
    with pytest.raises(UserError, match="needs vLLM"):
        run(GRPO(), check=True, rollout="vllm")


def test_a_push_needs_a_login(run, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="hf auth login"):
        run(DPO(), check=True, push_to_hub=True)


def test_truncated_weights_are_refused_and_a_folder_without_any_gets_a_warning(run, model_dir, tmp_path, caplog):
    weights = shutil.copytree(model_dir, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="its files are complete"):
        run(DPO(), check=True, model=str(weights.parent))

    weights.unlink()
    run(DPO(), check=True, model=str(weights.parent))
    assert "holds no weights" in caplog.text


def test_an_adapter_has_to_fit_its_base_and_the_flags(run, model_dir, tmp_path, caplog):
    adapter = tmp_path / "adapter"
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).save_pretrained(adapter)
    run(DPO(), check=True, model=str(adapter))
    run(DPO(), check=True, model=str(adapter), lora_r=4)
    assert "it keeps r 2, not 4" in caplog.text

    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["q_proj"]}))
    with pytest.raises(UserError, match="match nothing"):
        run(DPO(), check=True, model=str(adapter))


def test_a_moving_reference_has_to_be_like_the_policy(run):
    run(DPO(), check=True, sync_ref_model=True, ref_model=tiny.make_model())
    with pytest.raises(UserError, match="--sync_ref_model"):
        run(DPO(), check=True, sync_ref_model=True, ref_model=tiny.make_model(num_hidden_layers=1))


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2}])
def test_a_checkpoint_has_to_be_of_this_model(run, model_dir, saved_model, lora):
    folder = run(DPO(), model=str(model_dir), save_steps=1, **lora).output_dir
    resume = {"check": True, "output_dir": folder, "resume_from_checkpoint": True, "max_steps": 2, **lora}
    run(DPO(), model=str(model_dir), **resume)
    with pytest.raises(UserError, match="is of another model"):
        run(DPO(), model=str(saved_model(num_hidden_layers=1)), **resume)
