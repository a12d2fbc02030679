"""Weights on their way in and out: loading, the stream, saving and 4 bits."""

import json
import math
from contextlib import closing

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from algos import DPO, GRPO, train
from sharding.backends.registry import make_sharder
from sharding.distributed.ranks import Ranks
from sharding.models.loading import load_trainable
from sharding.options import Lora, SharderOptions
from tests import plain, tiny
from tests.sharding.layouts import SPLIT, deepspeed_json

IDS = torch.tensor([[1, 50, 60, 70]])


def streamed(sharding, model, folder, **options):
    """A job that gives an adapter values, streams twice, and saves."""
    json = deepspeed_json(folder, 3) if sharding == "zero3" else None

    def work():
        with (
            Ranks(True) as ranks,
            closing(make_sharder(SharderOptions(sharding=sharding, deepspeed=json, **options), ranks)) as sharder,
        ):
            sharder.load_policy(str(model))
            for name, part in sharder.policy.parts(trainable=True).items():
                if "lora_" in name:
                    part.normal_(std=0.1)
            before = {name: part.clone() for name, part in sharder.policy.parts().items()}
            pairs = [(name, value.clone()) for name, value in sharder.stream()]
            torch.testing.assert_close(sharder.policy.parts(), before, rtol=0, atol=0)
            sharder.save(folder / "saved", "float32")
            return [(name, value.numpy()) for name, value in pairs]

    return work


def as_state(pairs):
    assert len(dict(pairs)) == len(pairs)
    return {name: torch.from_numpy(value) for name, value in pairs}


@pytest.mark.parametrize(
    ("kind", "overrides"), [("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("mixtral", {}), ("gemma3", {})]
)
@pytest.mark.parametrize("sharding", SPLIT)
def test_the_stream_has_each_weight_once_as_the_checkpoint_does(
    two_ranks, saved_model, tmp_path, sharding, kind, overrides
):
    model = saved_model(kind, **overrides)
    for pairs in two_ranks(streamed(sharding, model, tmp_path)):
        torch.testing.assert_close(as_state(pairs), load_file(model / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "targets"), [("llama", None), ("llama", ["lm_head", "v_proj"]), ("qwen3_moe", None)])
@pytest.mark.parametrize("sharding", SPLIT)
def test_the_stream_merges_lora_out_of_place(two_ranks, saved_model, tmp_path, sharding, kind, targets):
    model = saved_model(kind)
    pairs, _ = two_ranks(streamed(sharding, model, tmp_path, lora=Lora(4, 8, targets)))
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path / "saved")
    merged.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(as_state(pairs), load_file(tmp_path / "merged/model.safetensors"))
    assert not torch.allclose(merged(IDS).logits, tiny.make_model(kind)(IDS).logits, atol=0.01)


def test_loading_leaves_each_rank_half_of_every_layer(two_ranks, saved_model):
    folder = saved_model(num_hidden_layers=8, intermediate_size=200)

    def work():
        import gc

        def alive():
            gc.collect()
            storages = [x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
            return sum({storage._cdata: storage.nbytes() for storage in storages}.values())

        with Ranks() as ranks:
            before = alive()
            _model = load_trainable(str(folder), SharderOptions(), ranks)
            return alive() - before

    whole, ends = plain.weights(AutoModelForCausalLM.from_pretrained(folder)).nbytes, 2 * tiny.VOCABULARY * 32 * 4
    assert two_ranks(work) == pytest.approx([ends + (whole - ends) / 2] * 2, rel=0.02)


def test_a_large_model_is_saved_in_several_files(run, monkeypatch):
    monkeypatch.setattr("sharding.state.save_pretrained.FILE_BYTES", 50_000)
    found = run(DPO())
    files = {path.name for path in found.output_dir.glob("*.safetensors")}
    assert len(files) > 2
    assert (
        set(json.loads((found.output_dir / "model.safetensors.index.json").read_text())["weight_map"].values()) == files
    )
    assert torch.equal(plain.weights(AutoModelForCausalLM.from_pretrained(found.output_dir)), found.weights)


@pytest.mark.parametrize("sharding", ["ddp", *SPLIT])
def test_a_model_object_gets_the_first_ranks_weights_and_is_handed_back_trained(two_ranks, run, tmp_path, sharding):
    settings = {"dataset": tiny.PAIRS, "optim": "sgd", "learning_rate": 0.01, "max_steps": 1, "prompts_per_step": 6}

    def work():
        model = tiny.make_model(seed=torch.distributed.get_rank())
        train(
            DPO(),
            model=model,
            tokenizer=tiny.make_tokenizer(),
            output_dir=tmp_path / "o",
            sharding=sharding,
            **settings,
        )
        return model(IDS).logits.tolist()

    expected = run(DPO(), max_grad_norm=1, **settings).model(IDS).logits
    for logits in two_ranks(work):
        torch.testing.assert_close(torch.tensor(logits), expected, rtol=0, atol=1e-4)


def in_4_bits(folder):
    """A float32 model with the values that 4 bits hold."""
    from bitsandbytes.functional import dequantize_4bit

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": "cpu"})
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in quantized.named_parameters():
        if hasattr(weight, "quant_state"):
            model.get_parameter(name).data = dequantize_4bit(weight.data, weight.quant_state).float()
    return model


@pytest.fixture
def wide_model(saved_model):
    return saved_model(hidden_size=64, intermediate_size=128, head_dim=16, initializer_range=0.15)


@pytest.mark.parametrize("algorithm", [DPO(), GRPO(beta=0.1, num_generations=3)], ids=type)
def test_qlora_is_lora_on_the_rounded_weights_in_one_process_and_under_ddp(
    same_as_alone, alone, wide_model, tokenizer, tmp_path, algorithm
):
    found = same_as_alone(algorithm, model=wide_model, load_in_4bit=True, sharding="ddp")
    in_4_bits(wide_model).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    found.assert_same(alone(algorithm, model=tmp_path, use_peft=True))
    assert algorithm.needs_rewards or found.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert AutoModelForCausalLM.from_pretrained(found.folder).peft_config


def test_a_4_bit_model_streams_in_float32_with_its_adapter(wide_model, tmp_path):
    state = as_state(streamed("none", wide_model, tmp_path, load_in_4bit=True, lora=Lora())())
    merged = PeftModel.from_pretrained(in_4_bits(wide_model), tmp_path / "saved").merge_and_unload()
    torch.testing.assert_close(state, merged.state_dict())
