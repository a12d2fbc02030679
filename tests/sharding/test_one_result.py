"""Every algorithm gives one process's samples, weights and metrics under every Sharder."""

from contextlib import closing

import pytest
from safetensors.torch import load_file

from algos import DPO, GRPO, ReMax
from tests import tiny
from tests.ranks import Pool
from tests.sharding.layouts import SHARDERS, SPLIT

ONLINE = GRPO(beta=0.1, num_generations=3)
ALGORITHMS = {"grpo": ONLINE, "remax": ReMax(beta=0.1, num_generations=2), "dpo": DPO()}
HALF, ALL = pytest.approx(0.5, abs=0.01), pytest.approx(1)
HELD = {  # policy, reference, optimizer
    "ddp": (ALL, ALL, ALL),
    "zero1": (ALL, ALL, HALF),
    "zero2": (ALL, ALL, HALF),
    "fsdp2": (HALF, HALF, HALF),
    "zero3": (HALF, HALF, HALF),
}


def assert_sharded(found, sharding):
    assert len(found.held) > 1
    for rank in found.held:
        assert (rank["policy"], rank["reference"], rank["optimizer"]) == HELD[sharding]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", SHARDERS)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_two_ranks_give_one_processs_result(same_as_alone, model_dir, name, sharding, lora):
    found = same_as_alone(ALGORITHMS[name], sharding=sharding, use_peft=lora)
    assert_sharded(found, sharding)
    start = load_file(model_dir / "model.safetensors")
    moved = [(x - start.get(key, 0)).abs().max() for key, x in found.weights.items() if "lora_A" not in key]
    assert min(moved) > 5e-4  # 50 times the tolerance


def test_zero1_equals_one_process(same_as_alone):
    assert_sharded(same_as_alone(ONLINE, sharding="zero1", use_peft=False), "zero1")


def test_a_two_by_two_mesh_and_more_ranks_than_prompts(same_as_alone, tmp_path_factory):
    with closing(Pool(4, tmp_path_factory)) as four:
        assert_sharded(same_as_alone(ONLINE, four, sharding="fsdp2", shard_group_size=2, use_peft=False), "fsdp2")
        found = same_as_alone(DPO(), four, sharding="zero3", prompts_per_step=3)
        assert [rank["policy"] for rank in found.held] == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("sharding", SPLIT)
def test_tied_and_untied_heads_equal_one_process(same_as_alone, saved_model, sharding, tied):
    found = same_as_alone(DPO(), model=saved_model(tie_word_embeddings=tied), sharding=sharding)
    assert_sharded(found, sharding)
    assert ("lm_head.weight" in found.weights) != tied


@pytest.mark.parametrize("sharding", [*SHARDERS, "zero1"])
def test_sgd_without_clipping_shows_the_gradients_scale(same_as_alone, sharding):
    same_as_alone(DPO(), sharding=sharding, optim="sgd", learning_rate=0.01, max_grad_norm=0, within=1e-6)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", SPLIT)
def test_gradient_checkpointing_equals_one_process(same_as_alone, sharding, lora):
    same_as_alone(DPO(), sharding=sharding, use_peft=lora, gradient_checkpointing=True)


@pytest.mark.parametrize("sharding", ["fsdp2", "zero1", "zero2", "zero3"])
def test_cpu_offload_equals_one_process(same_as_alone, sharding):
    assert_sharded(same_as_alone(ONLINE, sharding=sharding, use_peft=False, cpu_offload=True), sharding)


def test_layers_that_stay_gathered_for_the_backward_pass(same_as_alone):
    assert_sharded(same_as_alone(ONLINE, sharding="fsdp2", use_peft=True, reshard_after_forward=False), "fsdp2")


@pytest.mark.parametrize("sharding", ["fsdp2", "zero2", "zero3"])
def test_bf16_is_the_same_arithmetic(on_ranks, alone, model_dir, sharding):
    """One pair in each micro-batch, so that both layouts round the same matmuls."""
    settings = {"optim": "sgd", "learning_rate": 0.01, "max_steps": 1, "max_tokens_per_microbatch": 1}
    found = on_ranks(DPO(), sharding=sharding, bf16=True, **settings)

    def gap(bf16):
        return max(
            (found.weights[name] - x).abs().max() for name, x in alone(DPO(), bf16=bf16, **settings).weights.items()
        )

    assert gap(bf16=True) < gap(bf16=False) / 3


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.parametrize("sharding", SPLIT)
def test_sampling_in_lockstep_equals_one_process(same_as_alone, saved_model, sharding, kind):
    """The second step has one prompt, so one rank only keeps the other company."""
    found = same_as_alone(ONLINE, model=saved_model(kind), sharding=sharding, gather_for_generation=False, max_steps=2)
    assert len({len(sample["completion_ids"]) for sample in found.samples}) > 2


@pytest.mark.parametrize("kind", ["gpt2", "gemma3", "lfm2", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("sharding", SPLIT)
def test_other_architectures_equal_one_process(same_as_alone, saved_model, sharding, kind):
    same_as_alone(ONLINE, model=saved_model(kind), sharding=sharding, max_steps=2)


@pytest.mark.parametrize("sharding", ["fsdp2", "zero2", "zero3"])
def test_one_sequence_in_each_pass_with_unequal_counts(same_as_alone, saved_model, sharding):
    same_as_alone(ONLINE, model=saved_model("mixtral"), sharding=sharding, router_aux_loss_coef=0.1, max_steps=2)


@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", ["lm_head"]), ("llama", ["embed_tokens", "q_proj", "lm_head"]), ("qwen3_moe", None)]
)
@pytest.mark.parametrize("sharding", SPLIT)
def test_lora_on_the_head_and_on_experts(same_as_alone, saved_model, two_ranks, sharding, kind, targets):
    def small_chunks(work):
        def chunked():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("rollout.logprobs.chunked_head.CHUNK_LOGITS", 5 * tiny.VOCABULARY)
                return work()

        return two_ranks(chunked)

    same_as_alone(
        DPO(), small_chunks, model=saved_model(kind), sharding=sharding, lora_r=4, lora_target_modules=targets
    )


@pytest.mark.parametrize("sharding", SPLIT)
def test_reuse_refill_batch_scaling_and_evaluation(same_as_alone, sharding):
    def coarse(completion_ids):
        return [float(ids[0] % 3 == 0) for ids in completion_ids]

    algorithm = GRPO(beta=0.1, num_generations=3, num_iterations=2, dynamic_sampling=True, scale_rewards="batch")
    found = same_as_alone(algorithm, sharding=sharding, reward_funcs=[coarse], eval_dataset=tiny.QUESTIONS[:3])
    assert found.metrics[1]["dynamic_sampling/replaced_groups"] > 0
    assert "eval_reward" in found.metrics[-1]
