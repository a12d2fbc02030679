"""QLoRA with its 4-bit base sharded: the same update as unsharded, in half the memory."""

from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from algos import DPO, GRPO, PPO
from benchmarks.qlora_memory import measure, resident_bytes
from sharding import Lora, Ranks, SharderOptions, UserError, make_sharder
from sharding.backends.registry import choose_sharder
from sharding.models.loading import load_trainable
from tests import plain, tiny
from tests.checkpoints.tools import outcome
from tests.sharding.layouts import SPLIT, deepspeed_json
from tests.sharding.test_weights import as_state, in_4_bits, streamed

pytest.importorskip("bitsandbytes")

SAMPLING = GRPO(beta=0.1, num_generations=2)
SHORT = {"load_in_4bit": True, "max_steps": 2, "prompts_per_step": 3}
ROWS = torch.tensor([[1, 50, 60, 70, 80], [1, 90, 40, 30, 20]])  # one for each rank


@contextmanager
def qlora_sharder(sharding, json, **options):
    options = SharderOptions(sharding=sharding, deepspeed=json, load_in_4bit=True, **{"lora": Lora(r=2)} | options)
    with Ranks(True) as ranks, make_sharder(options, ranks) as sharder:
        yield sharder


def json_for(sharding, folder):
    return deepspeed_json(folder, int(sharding[-1])) if sharding.startswith("zero") else None


def logp(lm, row):
    return -lm(input_ids=row[None], labels=row[None], use_cache=False).loss


def loss_of(policy_logp, reference_logp):
    return -torch.nn.functional.logsigmoid(policy_logp - reference_logp)


@pytest.mark.parametrize("sharding", ["ddp", "zero2", *SPLIT])
def test_two_steps_are_those_of_plain_torch_on_the_rounded_weights(two_ranks, saved_model, tmp_path, sharding):
    folder = saved_model("qwen2")
    json = json_for(sharding, tmp_path)

    def work():
        with qlora_sharder(sharding, json, optim="sgd", max_grad_norm=0) as sharder:
            sharder.load_policy(str(folder))
            reference = sharder.reference()
            assert reference.placement is sharder.policy.placement
            sharder.save(tmp_path / "start", "float32")
            row = ROWS[sharder.ranks.rank]
            for _ in range(2):
                with torch.no_grad():
                    reference_logp = reference.run(lambda lm: logp(lm, row))
                sharder.backward(loss_of(sharder.policy.run(lambda lm: logp(lm, row)), reference_logp))
                sharder.step(0.1)
            sharder.save(tmp_path / "end", "float32")

    two_ranks(work)
    base = in_4_bits(folder)
    model = PeftModel.from_pretrained(in_4_bits(folder), tmp_path / "start", is_trainable=True).eval()
    start = plain.weights(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        sum(loss_of(logp(model, row), logp(base, row).detach()) for row in ROWS).backward()
        optimizer.step()
    found = plain.weights(PeftModel.from_pretrained(in_4_bits(folder), tmp_path / "end"))
    assert plain.relative_error(found - start, plain.weights(model) - start) < 1e-4


@pytest.mark.parametrize(
    ("sharding", "settings"),
    [
        ("fsdp2", {"gradient_checkpointing": True, "bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": True}),
        ("fsdp2", {"gather_for_generation": False, "cpu_offload": True, "use_dora": True}),
        ("zero3", {"use_dora": True, "max_steps": 1}),
    ],
    ids=str,
)
def test_sampling_and_training_are_as_in_one_process(same_as_alone, saved_model, sharding, settings):
    settings = SHORT | settings | {"max_completion_length": 4, "peft_config": {"bias": "all"}}
    found = same_as_alone(SAMPLING, model=saved_model("qwen2"), sharding=sharding, **settings)
    assert [held["policy"] for held in found.held] == pytest.approx([0.5, 0.5], abs=0.01)


def test_in_bf16_the_gradient_is_that_of_one_process(on_ranks, alone):
    settings = SHORT | {"bf16": True, "max_steps": 1}
    [found], [expected] = on_ranks(DPO(), sharding="fsdp2", **settings).metrics, alone(DPO(), **settings).metrics
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.01)


def test_a_critic_is_sharded_in_4_bits_too(on_ranks, alone):
    settings = SHORT | {"max_completion_length": 4}
    found, expected = on_ranks(PPO(), sharding="fsdp2", **settings), alone(PPO(), **settings)
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-5)
    assert found.metrics[-1] == pytest.approx(expected.metrics[-1], rel=1e-3, abs=1e-4)


def quantized(folder, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": "cpu"})


def test_an_adapter_is_continued_on_a_base_that_was_saved_in_4_bits(
    same_as_alone, alone, model_dir, tokenizer, tmp_path
):
    quantized(model_dir, bnb_4bit_quant_storage="bfloat16").save_pretrained(tmp_path / "base")
    for name, base in (("adapter", tmp_path / "base"), ("unquantized", model_dir)):
        model = get_peft_model(tiny.make_model(), LoraConfig(r=2, init_lora_weights=False))
        model.active_peft_config.base_model_name_or_path = str(base)
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    found = same_as_alone(DPO(), model=tmp_path / "adapter", sharding="fsdp2", **SHORT)
    found.assert_same(alone(DPO(), model=tmp_path / "unquantized", **SHORT))


def test_a_model_object_is_handed_back_trained_with_its_own_layers(two_ranks, model_dir):
    def work(sharding):
        model = quantized(model_dir)
        with qlora_sharder(sharding, None, optim="sgd") as sharder:
            sharder.load_policy(model)
            sharder.backward(sharder.policy.run(lambda lm: logp(lm, ROWS[sharder.ranks.rank])))
            sharder.step(0.1)
            sharder.hand_back()
        assert type(model.model.layers[0].mlp.up_proj.base_layer).__name__ == "Linear4bit"
        return logp(model, ROWS[0]).item()

    expected = two_ranks(lambda: work("ddp"))
    assert two_ranks(lambda: work("fsdp2")) == pytest.approx(expected, abs=1e-5)
    assert expected[0] != pytest.approx(logp(quantized(model_dir), ROWS[0]).item(), abs=0.01)


@pytest.mark.parametrize("sharding", SPLIT)
def test_the_stream_has_the_rounded_weights_with_the_adapter_merged(two_ranks, model_dir, tmp_path, sharding):
    lora = Lora(target_modules=["q_proj", "down_proj"])
    streams = two_ranks(streamed(sharding, model_dir, tmp_path, load_in_4bit=True, lora=lora))
    merged = PeftModel.from_pretrained(in_4_bits(model_dir), tmp_path / "saved").merge_and_unload()
    for pairs in streams:
        torch.testing.assert_close(as_state(pairs), merged.state_dict())


@pytest.mark.parametrize("sharding", ["ddp", "fsdp2"])
def test_gpt2s_matrices_are_streamed_the_way_round_that_its_files_have_them(two_ranks, saved_model, tmp_path, sharding):
    folder = saved_model("gpt2")
    lora = Lora(r=1, alpha=1, target_modules=["c_attn"])
    pairs, _ = two_ranks(streamed(sharding, folder, tmp_path, load_in_4bit=True, lora=lora))
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.load_state_dict(as_state(pairs), strict=False)
    expected = PeftModel.from_pretrained(quantized(folder), tmp_path / "saved").requires_grad_(False)
    expected.enable_input_require_grads()  # or on some CPUs bitsandbytes takes a kernel in bf16
    torch.testing.assert_close(model(ROWS).logits, expected(ROWS).logits, rtol=0, atol=1e-4)


def test_a_resume_is_exact_and_a_checkpoint_moves_between_layouts(on_ranks, saved_model):
    settings = SHORT | {"save_steps": 1, "save_total_limit": 2, "ref_model": saved_model(seed=1)}
    sharded = on_ranks(DPO(), sharding="fsdp2", **settings)
    start = sharded.folder / "checkpoint-1"
    resumed = on_ranks(DPO(), sharding="fsdp2", resume_from_checkpoint=start, **settings)
    assert outcome(resumed.folder) == outcome(sharded.folder)
    on_ranks(DPO(), sharding="ddp", resume_from_checkpoint=start, **settings).assert_same(sharded)

    unsharded = on_ranks(DPO(), sharding="ddp", **settings)
    start = unsharded.folder / "checkpoint-1"
    on_ranks(DPO(), sharding="fsdp2", resume_from_checkpoint=start, **settings).assert_same(unsharded)


@pytest.mark.parametrize("sharding", SPLIT)
def test_a_rank_holds_half_of_the_base_and_never_all_of_it(two_ranks, saved_model, tmp_path, sharding):
    sizes = {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    folder = saved_model(tie_word_embeddings=True, **sizes)
    # Half a byte for a weight, and a float32 scale for 64 of them.
    in_layers = 12 * (3 * 128 * 256 + 3 * 128 * 128) * (1 / 2 + 4 / 64)
    base_bytes = in_layers + 4 * 128 * tiny.VOCABULARY
    json = json_for(sharding, tmp_path)

    def work():
        with qlora_sharder(sharding, json, lora=Lora(r=1, target_modules=["v_proj"])) as sharder:
            return tuple(measure(sharder, str(folder)))

    for resident, peak in two_ranks(work):
        assert 0.5 <= resident / base_bytes <= 0.55
        assert peak < base_bytes


def test_zero3_frees_a_layer_that_the_backward_pass_has_yet_to_use(two_ranks, saved_model, tmp_path):
    folder = saved_model(hidden_size=256, intermediate_size=1024)
    json = deepspeed_json(tmp_path, 3)

    def work():
        with qlora_sharder("zero3", json) as sharder:
            sharder.load_policy(str(folder))
            before = resident_bytes()
            loss = sharder.policy.run(lambda lm: logp(lm, ROWS[0, :2]))
            grown = resident_bytes() - before
            sharder.backward(loss)
            return grown

    assert max(two_ranks(work)) < 256 * 1024 / 2  # one matrix of the MLP


def test_transformers_leaves_the_quantizing_to_us(model_dir, monkeypatch):
    """It would do it on the host, where a large model takes far longer than on a GPU."""
    monkeypatch.delattr("bitsandbytes.nn.Params4bit._quantize")
    with Ranks(True) as ranks:
        loaded = load_trainable(str(model_dir), SharderOptions(load_in_4bit=True, lora=Lora()), ranks, pack_4bit=True)
    assert loaded.model.root.lm.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, "ddp"), ({"cpu_offload": True}, "fsdp2"), ({"shard_group_size": 2}, "fsdp2")]
)
def test_auto_shards_a_4_bit_base_only_for_a_flag_that_needs_it(settings, expected):
    assert choose_sharder(SharderOptions(load_in_4bit=True, **settings), 4)[0] == expected


def test_a_torch_whose_fsdp2_has_no_integer_weights_is_refused(monkeypatch):
    monkeypatch.setattr("sharding.backends.registry.version", lambda _: "2.11.0+cu128")
    with pytest.raises(UserError, match=r"Install torch 2\.12 or later"):
        choose_sharder(SharderOptions(load_in_4bit=True, sharding="fsdp2"), 2)
