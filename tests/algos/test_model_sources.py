"""A model's revision, its init kwargs and its remote code reach everything that loads it."""

import json
import shutil

import pytest
import torch
import yaml
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, dynamic_module_utils

from algos import DPO, GRPO, Distill, RewardModel
from algos.export import export
from sharding import UserError, load_config, model_source
from tests import plain, tiny
from tests.checkpoints.tools import outcome, trained, weights_in

NAME = "someone/tiny"
IDS = torch.tensor([[1, 50, 60, 70]])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into the Hub's cache, as a revision of a repository. The Hub itself is not asked."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(folder, revision, name=NAME):
        repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        commit = revision.encode().hex().ljust(40, "0")
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)

    return publish


@pytest.fixture
def tuned(publish, saved_model, model_dir, tmp_path):
    """The folder of the revision `tuned`. On `main`, the model has another size and no tokenizer."""
    tiny.make_model(num_hidden_layers=1).save_pretrained(tmp_path / "main")
    publish(tmp_path / "main", "main")
    publish(model_dir, "tuned")
    return model_dir


@pytest.mark.parametrize("asked", [{"model_revision": "tuned"}, {"model_init_kwargs": {"revision": "tuned"}}], ids=str)
def test_a_revision_gives_the_policy_its_tokenizer_and_its_reference(run, tuned, asked):
    expected = run(DPO(), model=tuned, tokenizer=None, max_steps=2)
    found = run(DPO(), model=NAME, tokenizer=None, ref_model=NAME, max_steps=2, **asked)
    torch.testing.assert_close(weights_in(found.output_dir), weights_in(expected.output_dir))


def test_an_adapter_names_the_revision_of_its_base_and_resumes(tuned, tmp_path):
    settings = {"model_revision": "tuned", "lora_r": 2, "max_steps": 3}
    trained(DPO(), NAME, tmp_path / "run", **settings)
    saved = LoraConfig.from_pretrained(tmp_path / "run")
    assert (saved.base_model_name_or_path, saved.revision) == (NAME, "tuned")
    trained(DPO(), NAME, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "run/checkpoint-2", **settings)
    assert outcome(tmp_path / "resumed")["weights"] == outcome(tmp_path / "run")["weights"]

    trained(DPO(), tuned, tmp_path / "local", lora_r=2, max_steps=3)
    assert torch.equal(weights_in(tmp_path / "run/checkpoint-2"), weights_in(tmp_path / "local/checkpoint-2"))


def test_the_revision_of_an_adapter_is_not_its_bases(run, publish, model_dir, tmp_path):
    publish(model_dir, "main")
    start = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), LoraConfig(r=2, init_lora_weights=False))
    start.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    publish(tmp_path / "adapter", "second", name="someone/adapter")
    result = run(DPO(), model="someone/adapter", model_revision="second", tokenizer=None, learning_rate=1e-12)
    export(result.output_dir, tmp_path / "merged", merge=True)
    torch.testing.assert_close(weights_in(tmp_path / "merged"), plain.weights(start.merge_and_unload()))


def test_a_teacher_has_a_revision_and_init_kwargs_of_its_own(run, tuned):
    def loss(**teacher):
        algorithm = Distill(teacher_model_name_or_path=NAME, max_completion_length=4, **teacher)
        return run(algorithm, model=tuned, dataset=tiny.QUESTIONS).metrics[0]["loss"]

    assert loss(teacher_model_revision="tuned") == pytest.approx(0, abs=1e-6)  # it is the student
    assert loss(teacher_model_revision="tuned", teacher_model_init_kwargs={"rms_norm_eps": 0.5}) > 0.01


def test_a_folder_has_no_revision_and_a_missing_one_is_named(run, tuned):
    with pytest.warns(UserWarning, match="--model_revision it-SFT has no effect, as .* is a folder"):
        run(DPO(), model=tuned, model_revision="it-SFT", check=True)
    with pytest.raises(UserError, match="at the revision 'it-SFT'"):
        load_config(model_source(NAME, "it-SFT"))


@pytest.mark.parametrize("use_peft", [False, True])
def test_init_kwargs_change_the_config_of_the_run_and_of_its_export(run, model_dir, tmp_path, use_peft):
    changed = AutoModelForCausalLM.from_pretrained(model_dir, rms_norm_eps=0.5)
    run(DPO(), model=changed, use_peft=use_peft, learning_rate=0.01)
    given = {"rms_norm_eps": 0.5, "device_map": "auto"}
    with pytest.warns(UserWarning, match="device_map has no effect"):
        result = run(
            DPO(), model=model_dir, model_init_kwargs=given, use_peft=use_peft, learning_rate=0.01, save_steps=1
        )
    assert yaml.safe_load((result.output_dir / "config.yaml").read_text())["model_init_kwargs"] == {"rms_norm_eps": 0.5}
    for index, source in enumerate((result.output_dir, result.output_dir / "checkpoint-1")):
        export(source, tmp_path / f"export{index}", merge=True)
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / f"export{index}")
        torch.testing.assert_close(exported(IDS).logits, changed(IDS).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"token": "hf_secret"}, "cannot have token. It would be written to config.yaml"),
        ({"quantization_config": {"load_in_4bit": True}}, "Use --load_in_4bit"),
        ({"rms_norm_epsilon": 0.5}, "rms_norm_epsilon, which the config of"),
        ({"trust_remote_code": "false"}, "true or false"),
        ({"rms_norm_eps": "1e-5"}, "'rms_norm_eps' expected float, got str"),
        ({"hidden_size": 128}, "do not have the shapes .* Check hidden_size"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "Add rope_theta"),
    ],
)
def test_init_kwargs_that_cannot_be_honoured_are_refused(run, model_dir, given, message):
    with pytest.raises(UserError, match=message) as refusal:
        run(DPO(), model=model_dir, model_init_kwargs=given)
    assert "hf_secret" not in str(refusal.value)


CONFIG_CODE = """
from transformers import LlamaConfig


class OwnConfig(LlamaConfig):
    model_type = "own"
"""
MODEL_CODE = """
import transformers

from .configuration_own import OwnConfig


class {class_name}(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def with_own_code(model_dir, folder, class_name="OwnForCausalLM"):
    """A copy of the Llama in `model_dir`, as an architecture that only its own files define."""
    shutil.copytree(model_dir, folder)
    (folder / "configuration_own.py").write_text(CONFIG_CODE)
    (folder / "modeling_own.py").write_text(MODEL_CODE.format(class_name=class_name))
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": f"modeling_own.{class_name}"}
    own = {"model_type": "own", "architectures": [class_name], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return folder


@pytest.mark.parametrize("use_peft", [False, True])
def test_remote_code_runs_only_when_it_is_trusted(run, publish, model_dir, tmp_path, monkeypatch, use_peft):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    publish(with_own_code(model_dir, tmp_path / "own"), "tuned")
    algorithm = GRPO(beta=0.1, num_generations=2)
    settings = {"tokenizer": None, "use_peft": use_peft, "learning_rate": 0.01, "save_steps": 1}
    remote = {"model": NAME, "model_revision": "tuned", **settings}
    run(algorithm, trust_remote_code=True, check=True, **remote)
    folder = run(algorithm, trust_remote_code=True, **remote).output_dir
    with pytest.raises(UserError, match="give --trust_remote_code"):
        run(algorithm, **remote)

    expected = weights_in(run(algorithm, model=model_dir, **settings).output_dir / "checkpoint-1")
    for index, source in enumerate((folder, folder / "checkpoint-1")):
        with pytest.raises(UserError, match="give --trust_remote_code"):
            export(source, tmp_path / "untrusted", merge=True)
        export(source, tmp_path / f"export{index}", merge=True, trust_remote_code=True)
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / f"export{index}", trust_remote_code=True)
        assert type(exported).__name__ == "OwnForCausalLM"
        torch.testing.assert_close(plain.weights(exported), expected, rtol=0, atol=1e-5)


SHADOWING_CODE = """
import torch
import transformers


class LlamaConfig(transformers.LlamaConfig):
    pass


class LlamaForCausalLM(transformers.LlamaForCausalLM):
    config_class = {config_class}

    def __init__(self, config):
        super().__init__(config)
        self.extra = torch.nn.Linear(2, 2, bias=False)
"""


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("has_config_class", [False, True])
def test_remote_code_for_an_architecture_that_transformers_has_keeps_its_weights(
    run, model_dir, tmp_path, monkeypatch, has_config_class, use_peft
):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    own = shutil.copytree(model_dir, tmp_path / "own")
    config_class = "LlamaConfig" if has_config_class else "transformers.LlamaConfig"
    (own / "modeling_own.py").write_text(SHADOWING_CODE.format(config_class=config_class))
    classes = {"AutoModelForCausalLM": "modeling_own.LlamaForCausalLM"}
    if has_config_class:
        classes["AutoConfig"] = "modeling_own.LlamaConfig"
    (own / "config.json").write_text(json.dumps(json.loads((own / "config.json").read_text()) | {"auto_map": classes}))
    save_file(load_file(own / "model.safetensors") | {"extra.weight": torch.eye(2)}, own / "model.safetensors")

    settings = {"model": own, "trust_remote_code": True, "use_peft": use_peft, "save_steps": 1}
    folder = run(DPO(), **settings).output_dir
    run(DPO(), check=True, resume_from_checkpoint=folder / "checkpoint-1", **settings)
    for index, source in enumerate((folder, folder / "checkpoint-1")):
        with pytest.raises(UserError, match="give --trust_remote_code"):
            export(source, tmp_path / "untrusted", merge=True)
        export(source, tmp_path / f"export{index}", merge=True, trust_remote_code=True)
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / f"export{index}", trust_remote_code=True)
        assert torch.equal(exported.extra.weight, torch.eye(2))
    assert "extra.weight" not in load_file(run(DPO(), model=own).output_dir / "model.safetensors")


def test_a_trusting_run_of_a_model_without_code_exports_without_the_flag(run, model_dir, tmp_path):
    folder = run(DPO(), model=model_dir, trust_remote_code=True).output_dir
    export(folder, tmp_path / "export")
    assert torch.equal(weights_in(tmp_path / "export"), weights_in(folder))


CLASSIFIER_CODE = """

class OwnForSequenceClassification(transformers.LlamaForSequenceClassification):
    config_class = OwnConfig

    def __init__(self, config):
        transformers.AutoModel.register(type(config), OwnModel, exist_ok=True)
        super().__init__(config)


class OwnModel(transformers.LlamaModel):
    config_class = OwnConfig
"""


def test_a_reference_a_teacher_and_a_reward_model_need_the_flag_too(run, model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    own = with_own_code(model_dir, tmp_path / "own")
    judge = with_own_code(run(RewardModel(), model=model_dir).output_dir, tmp_path / "judge")
    (judge / "modeling_own.py").write_text((judge / "modeling_own.py").read_text() + CLASSIFIER_CODE)
    config = json.loads((judge / "config.json").read_text()) | {"architectures": ["OwnForSequenceClassification"]}
    config["auto_map"]["AutoModelForSequenceClassification"] = "modeling_own.OwnForSequenceClassification"
    (judge / "config.json").write_text(json.dumps(config))

    for algorithm, settings in (
        (DPO(), {"ref_model": own}),
        (Distill(teacher_model_name_or_path=own, max_completion_length=4), {"dataset": tiny.QUESTIONS}),
        (GRPO(num_generations=2, max_completion_length=4), {"reward_funcs": [str(judge)]}),
        (RewardModel(), {"model": judge}),
    ):
        settings = {"model": model_dir, **settings}
        with pytest.raises(UserError, match="give --trust_remote_code"):
            run(algorithm, **settings)
        run(algorithm, trust_remote_code=True, check=True, **settings)
        folder = run(algorithm, trust_remote_code=True, save_steps=1, **settings).output_dir

    export(folder / "checkpoint-1", tmp_path / "export", trust_remote_code=True)
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in (folder, tmp_path / "export")))
