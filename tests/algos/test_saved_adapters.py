"""Adapters and models from elsewhere: all of them is trained on, and what loaded them loads the result."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from algos import DPO, GRPO
from algos.export import export
from sharding import UserError
from tests import tiny
from tests.checkpoints.tools import trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, as the tests make and load adapters

IDS = torch.tensor([[1, 50, 60, 70]])
WEIGHTS = "adapter_model.safetensors"


def assert_same_logits(model, expected, ids=IDS):
    torch.testing.assert_close(model(input_ids=ids).logits, expected(input_ids=ids).logits, rtol=0, atol=2e-4)


def with_adapter(model, **settings):
    defaults = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(**defaults | settings)).eval()


def outputs_of(run_folder, step):
    """The folders with the run's adapter, and those with it merged: from its final files and from a checkpoint."""
    adapters, merged = [run_folder], []
    for source in (run_folder, run_folder / f"checkpoint-{step}"):
        for merge, folders in ((False, adapters), (True, merged)):
            folders.append(run_folder.with_name(f"{source.name}, merge={merge}"))
            export(source, folders[-1], merge=merge)
    return adapters, merged


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, tokenizer):
    """A Qwen3.5, of which `AutoModelForCausalLM` loads only the language model."""
    text = tiny.make_config().to_diff_dict() | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text["rope_parameters"] |= {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    del text["model_type"]
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 4, "patch_size": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    folder = tmp_path_factory.mktemp("qwen")
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def on_wrapper(base, adapter):
    return PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), adapter)


@pytest.mark.parametrize("targets", ["all-linear", r"model\.language_model\..*\.up_proj"], ids=str)
def test_an_adapter_of_a_conditional_generation_class_is_continued(qwen, tmp_path, targets):
    start = with_adapter(AutoModelForImageTextToText.from_pretrained(qwen), target_modules=targets)
    start.save_pretrained(tmp_path / "adapter")
    trained(DPO(), tmp_path / "adapter", tmp_path / "run", max_steps=2, learning_rate=1e-9)
    adapters, merged = outputs_of(tmp_path / "run", 2)
    for folder in adapters:
        torch.testing.assert_close(load_file(folder / WEIGHTS), load_file(tmp_path / "adapter" / WEIGHTS))
        assert_same_logits(on_wrapper(qwen, folder), start)
    for folder in merged:
        assert_same_logits(AutoModelForImageTextToText.from_pretrained(folder), start)


@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"]], ids=str)
def test_a_new_adapter_loads_on_the_conditional_generation_class(qwen, tmp_path, targets):
    model = AutoModelForCausalLM.from_pretrained(qwen)
    trained(DPO(), model, tmp_path / "run", max_steps=2, use_peft=True, lora_target_modules=targets, learning_rate=0.02)
    assert not torch.allclose(model(IDS).logits, AutoModelForCausalLM.from_pretrained(qwen)(IDS).logits, atol=0.01)
    adapters, merged = outputs_of(tmp_path / "run", 2)
    for folder in adapters:
        assert_same_logits(on_wrapper(qwen, folder), model)
        assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), model)
    for folder in merged:
        assert_same_logits(AutoModelForImageTextToText.from_pretrained(folder), model)
        assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), model)


def test_a_fully_trained_language_model_is_saved_with_its_vision_tower(qwen, tmp_path, caplog):
    base = shutil.copytree(qwen, tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    trained(DPO(), model, tmp_path / "run", max_steps=2, learning_rate=0.01)
    export(tmp_path / "run/checkpoint-2", tmp_path / "exported")
    vision = AutoModelForImageTextToText.from_pretrained(base).model.visual.state_dict()
    for folder in (tmp_path / "run", tmp_path / "exported"):
        assert load_file(folder / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
        whole = AutoModelForImageTextToText.from_pretrained(folder)
        torch.testing.assert_close(whole.model.visual.state_dict(), vision)
        assert_same_logits(whole, model)
        assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), model)

    shutil.rmtree(base)
    export(tmp_path / "run/checkpoint-2", tmp_path / "alone")
    assert "Only the language model is written" in caplog.text
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "alone"), model)


def test_an_adapter_of_the_language_model_alone_keeps_its_keys(qwen, tmp_path):
    start = with_adapter(AutoModelForCausalLM.from_pretrained(qwen))
    start.save_pretrained(tmp_path / "adapter")
    trained(DPO(), tmp_path / "adapter", tmp_path / "run", max_steps=1, learning_rate=1e-9)
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run"), start)


def test_an_adapter_with_the_keys_of_an_older_transformers_is_continued(saved_model, tmp_path):
    start = with_adapter(AutoModelForCausalLM.from_pretrained(saved_model("gemma3")))
    start.save_pretrained(tmp_path / "adapter")
    weights = load_file(tmp_path / "adapter" / WEIGHTS)
    renamed = {key.replace("model.language_model.", "language_model.model."): value for key, value in weights.items()}
    renamed = {
        key.replace("model.vision_tower.", "vision_tower.vision_model."): value for key, value in renamed.items()
    }
    save_file(renamed, tmp_path / "adapter" / WEIGHTS)
    trained(DPO(), tmp_path / "adapter", tmp_path / "run", max_steps=1, learning_rate=1e-9)
    torch.testing.assert_close(load_file(tmp_path / "run" / WEIGHTS), weights)


FIRST = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights | {FIRST.replace(".0.", ".9."): torch.ones(2, 32)}, r"match nothing.*layers\.9\."),
        (lambda weights: {key.replace("layers", "blocks"): x for key, x in weights.items()}, "8 of its keys match"),
        (lambda weights: {key: x for key, x in weights.items() if key != FIRST}, r"lacks 1 .*layers\.0\.mlp"),
        (lambda weights: weights | {FIRST: torch.ones(2, 33)}, r"size mismatch.*layers\.0\.mlp"),
    ],
    ids=["one more", "another prefix", "one less", "another shape"],
)
def test_an_adapter_that_does_not_fit_is_refused(run, model_dir, tmp_path, change, message):
    adapter = tmp_path / "adapter"
    with_adapter(AutoModelForCausalLM.from_pretrained(model_dir)).save_pretrained(adapter)
    save_file(change(load_file(adapter / WEIGHTS)), adapter / WEIGHTS)
    for settings in ({"model": adapter}, {"ref_model": adapter}):
        with pytest.raises(UserError, match=message):
            run(DPO(), **settings)
    with pytest.raises(UserError, match=message):
        export(adapter, tmp_path / "merged", merge=True)


def test_an_adapter_without_readable_weights_is_refused(run, model_dir, tmp_path):
    adapter = tmp_path / "adapter"
    with_adapter(AutoModelForCausalLM.from_pretrained(model_dir)).save_pretrained(adapter, safe_serialization=False)
    weights = adapter / "adapter_model.bin"
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(UserError, match="its weights are damaged"):
        run(DPO(), model=adapter, check=True)
    weights.unlink()
    with pytest.raises(UserError, match=f"it has no {WEIGHTS}"):
        run(DPO(), model=adapter, check=True)


NEW_IDS = torch.tensor([[1, 50, tiny.VOCABULARY, 60]])
NEW_PAIRS = [row | {"chosen": f"<tool>{row['chosen']}"} for row in tiny.PAIRS]


def save_with_added_token(base, folder, rows=tiny.VOCABULARY + 1, **settings):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<unused{n}>" for n in range(tiny.VOCABULARY - len(tokenizer))] + ["<tool>"])
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = with_adapter(model, **settings)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": [tiny.VOCABULARY]}),
    ],
    ids=str,
)
def test_an_adapter_with_added_tokens_is_continued_and_loads_again(saved_model, tmp_path, tied, settings):
    start = save_with_added_token(saved_model(tie_word_embeddings=tied), tmp_path / "adapter", **settings)
    trained(DPO(), tmp_path / "adapter", tmp_path / "run", dataset=NEW_PAIRS, max_steps=2, learning_rate=1e-9)
    adapters, merged = outputs_of(tmp_path / "run", 2)
    for folder in adapters:
        assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(folder), start, NEW_IDS)
    for folder in merged:
        assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), start, NEW_IDS)


def test_padded_embeddings_are_kept_on_two_ranks_and_over_a_resume(two_ranks, model_dir, tmp_path):
    save_with_added_token(model_dir, tmp_path / "adapter", rows=tiny.VOCABULARY + 64)
    algorithm = GRPO(beta=0.1, num_generations=2, max_completion_length=4)
    two_ranks(lambda: trained(algorithm, tmp_path / "adapter", tmp_path / "run", max_steps=3).metrics)
    checkpoint = tmp_path / "run/checkpoint-2"
    trained(algorithm, tmp_path / "adapter", tmp_path / "resumed", max_steps=3, resume_from_checkpoint=checkpoint)
    export(checkpoint, tmp_path / "exported")
    torch.testing.assert_close(load_file(tmp_path / "resumed" / WEIGHTS), load_file(tmp_path / "run" / WEIGHTS))
    key = "base_model.model.lm_head.weight"
    for name in ("run", "exported"):
        assert torch.equal(load_file(tmp_path / name / WEIGHTS)[key], load_file(tmp_path / "adapter" / WEIGHTS)[key])


def test_embeddings_that_an_adapter_replaces_without_resizing_are_kept(model_dir, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    model.lm_head.weight.data *= 2
    start = with_adapter(model)
    start.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    trained(DPO(), tmp_path / "adapter", tmp_path / "run", max_steps=2, learning_rate=1e-9)
    for folder in outputs_of(tmp_path / "run", 2)[0]:
        assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(folder), start)


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}], ids=str
)
def test_an_adapter_with_tied_weights_exports(saved_model, tmp_path, settings):
    base = saved_model(tie_word_embeddings=True)
    model = with_adapter(AutoModelForCausalLM.from_pretrained(base), ensure_weight_tying=True, **settings)
    trained(DPO(), model, tmp_path / "run", max_steps=2, learning_rate=0.01)
    adapters, merged = outputs_of(tmp_path / "run", 2)

    # Format 1 has no list of the adapter's keys.
    older = shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "format 1")
    (older / "adapter_keys.json").unlink(missing_ok=True)
    manifest = json.loads((older / "policy_zoo.json").read_text())
    manifest = {key: manifest[key] for key in ("step", "began", "files", "shapes", "data", "start")}
    manifest["files"].pop("adapter_keys.json", None)
    (older / "policy_zoo.json").write_text(json.dumps(manifest | {"format_version": 1}))
    export(older, tmp_path / "from format 1")

    for folder in (*adapters, tmp_path / "from format 1"):
        assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(folder), model)
    for folder in merged:
        assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), model)


@pytest.fixture
def gemma(saved_model, tmp_path):
    """With its processor's files as they are on the Hub."""
    folder = shutil.copytree(saved_model("gemma3"), tmp_path / "gemma")
    tokenizer = tiny.make_tokenizer()
    tokenizer._set_model_specific_special_tokens({"boi_token": "{", "eoi_token": "}", "image_token": "|"})
    tokenizer.save_pretrained(folder)
    processor = {"processor_class": "Gemma3Processor"}
    images = processor | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(processor | {"image_seq_length": 4}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "<image>" + tiny.TEMPLATE}))
    return folder


@pytest.mark.parametrize("lora", [False, True])
def test_the_processor_loads_from_every_output(gemma, tmp_path, lora):
    trained(DPO(), gemma, tmp_path / "run", max_steps=2, use_peft=lora)
    adapters, merged = outputs_of(tmp_path / "run", 2)
    for folder in (*adapters, *merged):
        processor = AutoProcessor.from_pretrained(folder)
        assert (processor.image_seq_length, processor.image_processor.size["height"]) == (4, 28)
        assert processor.chat_template == "<image>" + tiny.TEMPLATE


def test_the_processor_gets_the_template_that_was_trained_on(gemma, tmp_path):
    template = "Hello. " + tiny.TEMPLATE
    trained(DPO(), gemma, tmp_path / "run", max_steps=2, use_peft=True, chat_template=template)
    adapters, merged = outputs_of(tmp_path / "run", 2)
    for folder in (*adapters, *merged):
        assert AutoProcessor.from_pretrained(folder).chat_template == template
