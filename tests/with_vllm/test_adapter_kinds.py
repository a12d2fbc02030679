"""vLLM samples from the policy, whatever kind of adapter it has and wherever its code is from."""

import pytest
from transformers import dynamic_module_utils

from algos import GRPO
from tests.algos.test_model_sources import with_own_code

MAX = "sampling/sampling_logp_difference/max"
SETTINGS = {"learning_rate": 0.05, "max_steps": 3}
ADAPTERS = [
    {"use_dora": True, "modules_to_save": ["lm_head", "norm"]},
    {"alpha_pattern": {"q_proj": 100}},
    {"use_rslora": True},
]


def assert_follows_the_policy(result):
    assert all(row["grad_norm"] > 0 for row in result.metrics)
    assert max(row[MAX] for row in result.metrics) < 1e-3


def test_an_engine_gets_dora_and_saved_modules(run, make_model_dir):
    model = make_model_dir(tie_word_embeddings=True)
    assert_follows_the_policy(run(GRPO(), model=model, rollout="vllm", peft_config=ADAPTERS[0], **SETTINGS))


def test_an_engine_starts_on_remote_code(run, model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    # Its class has Llama's name, under which vLLM has an implementation.
    model = with_own_code(model_dir, tmp_path / "own", class_name="LlamaForCausalLM")
    assert_follows_the_policy(run(GRPO(), model=model, rollout="vllm", trust_remote_code=True, **SETTINGS))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_server_that_loads_adapters_gets_the_others_merged(run, server, model_dir):
    for fields in reversed(ADAPTERS):  # the plain one first, as merged weights replace the server's base
        result = run(GRPO(), model=model_dir, vllm_server_base_url=server.url, peft_config=fields, **SETTINGS)
        assert_follows_the_policy(result)
