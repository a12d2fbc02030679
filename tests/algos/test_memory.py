"""The memory estimate against the allocator, the plan that follows from it, and the advice when memory runs out."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM, Qwen3Config

from algos import DPO, GRPO, RunError
from algos.setup import memory_planner as planning
from algos.setup.memory_budget import MemoryBudget
from algos.setup.memory_planner import MemoryPlan, MemoryPlanner, Workload
from algos.trainer.learner import Learner
from rollout.engines.torch.torch_rollout import TorchRollout
from sharding.backends.fsdp2 import FSDP2
from sharding.backends.replicated import Replicated
from sharding.memory_estimate import ModelSize, ShardingLayout
from sharding.options import Lora, SharderOptions
from tests import plain, tiny

SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "head_dim": 32, "vocab_size": 2000}
PAIRS = [{"prompt": f"{n}" + "q" * 40, "chosen": "x" * 200, "rejected": "z" * 200} for n in range(2)]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (DPO(), {}),
        (DPO(), {"gradient_checkpointing": True}),
        (DPO(), {"bf16": True}),
        (DPO(), {"bf16": True, "use_peft": True}),
        (DPO(), {"use_dora": True, "lora_modules_to_save": ["lm_head"]}),
        (GRPO(num_generations=32), {"max_completion_length": 64, "max_tokens_per_microbatch": 1, "use_peft": True}),
    ],
    ids=["float32", "checkpointing", "bf16", "lora", "dora", "sampling"],
)
def test_the_estimate_is_within_15_percent_of_the_allocators_peak(run, saved_model, monkeypatch, algorithm, settings):
    estimates, plan = [], MemoryBudget.plan.func

    def noted(memory):
        estimates.append(memory.planner.estimate(plan(memory)))
        return plan(memory)

    monkeypatch.setattr(MemoryBudget, "plan", property(noted))
    monkeypatch.setattr(
        "algos.trainer.throughput.matmul_rate", lambda *_: 1.0
    )  # its matrices outweigh so small a model
    folder = saved_model(max_position_embeddings=512, initializer_range=0.02, **SMALL)
    settings = {"model": folder, "dataset": PAIRS, "optim": "adamw", "learning_rate": 1e-4, "max_steps": 2} | settings
    if algorithm.needs_rewards:
        settings |= {"dataset": [{"prompt": pair["prompt"]} for pair in PAIRS], "max_steps": 1}
    with torch.profiler.profile(profile_memory=True) as profile:
        run(algorithm, prompts_per_step=2, **settings)
    assert estimates[0].peak == pytest.approx(plain.peak_bytes(profile), rel=0.15)


@pytest.fixture(scope="module")
def qwen3():
    """The 1.7B model on one card, with the step of `gpu-grpo`."""
    shape = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "tie_word_embeddings": True}
    model = ModelSize.of(Qwen3Config(num_attention_heads=16, num_key_value_heads=8, **shape))
    work = Workload(prompts=32, group_size=8, prompt_tokens=200, completion_tokens=1024, longest=1224, samples=True)
    return MemoryPlanner(model, model, ShardingLayout(Replicated, SharderOptions(), 1, bf16=True, on_gpu=True), work)


def test_checkpointing_comes_only_when_no_good_micro_batch_fits_without(qwen3):
    plans = [qwen3.choose(gigabytes * 1e9, None, None, None) for gigabytes in (200, 72, 55, 42)]
    assert [plan.checkpointing for plan in plans] == [False, False, False, True]
    assert plans[0] == MemoryPlan(10240, False, 256)
    assert plans[0].microbatch_tokens >= plans[1].microbatch_tokens > plans[2].microbatch_tokens >= 2048
    assert plans[1].rows == 256 > plans[2].rows > plans[3].rows
    for plan, gigabytes in zip(plans, (200, 72, 55, 42), strict=True):
        assert qwen3.estimate(plan).peak <= gigabytes * 1e9


def test_what_the_user_gave_stays(qwen3):
    assert qwen3.choose(10e9, 5000, False, 99) == MemoryPlan(5000, False, 99)
    assert qwen3.choose(72e9, 30000, None, None) == MemoryPlan(30000, True, 256)
    assert qwen3.choose(200e9, None, True, None).checkpointing


def test_a_long_prompt_keeps_its_group_in_one_micro_batch(qwen3):
    work = replace(qwen3.workload, prompts=8, prompt_tokens=8000, completion_tokens=512, longest=8512)
    assert replace(qwen3, workload=work).choose(72e9, None, None, None).microbatch_tokens >= 8000 + 8 * 512


def test_an_evaluation_that_samples_more_than_a_step_sets_the_rows(qwen3):
    step = replace(qwen3.workload, prompts=8, prompt_tokens=512, completion_tokens=2048, longest=2560)
    assert replace(qwen3, workload=step).choose(72e9, None, None, None).rows == 256  # of which a step uses 64
    rows = replace(qwen3, workload=replace(step, eval_prompts=1000)).choose(72e9, None, None, None).rows
    bytes_a_token = 2 * 2 * 28 * 8 * 128
    assert 35e9 < rows * 2560 * bytes_a_token < 72e9 - 14 * qwen3.model.weights


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text", "qwen3_moe", "gpt_oss", "mamba", "lfm2", "bloom"])
def test_a_model_whose_layers_differ_has_an_estimate(qwen3, kind):
    planner = replace(qwen3, model=ModelSize.of(AutoConfig.for_model(kind)))
    assert planner.estimate(MemoryPlan(2048, False, 8)).peak > 16 * planner.model.weights


def test_a_model_without_an_estimate_gets_a_careful_plan_and_a_warning(run, monkeypatch, caplog):
    class OwnConfig(LlamaConfig):
        model_type = "own"

    monkeypatch.setattr(planning, "device_memory", lambda _: 80e9)
    run(
        DPO(),
        model=LlamaForCausalLM(OwnConfig(vocab_size=320, hidden_size=32, num_hidden_layers=1, intermediate_size=8)),
    )
    assert "--max_tokens_per_microbatch 2048 --gradient_checkpointing true, as it has no memory estimate" in caplog.text


def test_sharding_and_lora_hold_less(qwen3):
    plan = MemoryPlan(2048, False, 8)
    whole = qwen3.estimate(plan)
    split = replace(qwen3, layout=replace(qwen3.layout, kind=FSDP2, ranks=8)).estimate(plan)
    assert (whole.weights, whole.reference) == (4 * qwen3.model.weights, 2 * qwen3.model.weights)
    assert (split.weights, split.optimizer) == (whole.weights / 8, whole.optimizer / 8)
    model = ModelSize.of(tiny.make_config(), Lora(r=2))
    assert replace(qwen3, model=model).estimate(plan).weights == 2 * model.weights + 4 * model.trained


def test_a_run_follows_its_plan(run, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(planning, "device_memory", lambda _: 1e3)
    found = run(GRPO())
    assert "--max_tokens_per_microbatch 1024 --gradient_checkpointing true --max_sequences_in_flight 8" in caplog.text
    assert "with gradient checkpointing on" in caplog.text
    assert "may not fit" in caplog.text
    assert "max_tokens_per_microbatch: null" in (found.output_dir / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("where", "first", "second"),
    [
        ((Learner, "run"), "--max_tokens_per_microbatch 60 (it was 120)", "--gradient_checkpointing true"),
        (
            (TorchRollout, "generate_groups"),
            "--max_sequences_in_flight 12 (it was 128)",
            "--sharding fsdp2, on several ranks",
        ),
    ],
)
def test_running_out_of_memory_says_which_flag_to_change_to_what(run, monkeypatch, where, first, second):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(*where, fail)
    with pytest.raises(RunError, match="Tried to allocate") as raised:
        run(GRPO(), max_tokens_per_microbatch=120)
    assert [line.strip() for line in str(raised.value).splitlines()[2:4]] == [first, second]


def test_running_out_of_memory_gives_advice_after_the_reference_was_precomputed(run):
    class TooLarge(DPO):
        def loss(self, batch):
            raise torch.OutOfMemoryError("out of memory")

    with pytest.raises(RunError, match="It ran out in the forward_backward phase"):
        run(TooLarge(precompute_ref_log_probs=True))
