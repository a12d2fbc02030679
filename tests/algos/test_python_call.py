"""`train` takes what TRL's trainers take, and a command takes callbacks."""

import json
from dataclasses import dataclass

import pytest
import torch
import yaml

from algos import DPO, GRPO, KTO, RLOO, SFT, Distill, RewardModel, UserError, flag, train
from algos.config.python_call import read_call
from algos.config.resolution import check_settings
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:TRL's settings")


def trl_config(name, **settings):
    import trl

    return getattr(trl, f"{name}Config")(**{"use_cpu": True, "bf16": False} | settings)


def test_a_script_for_trl_trains_with_its_trainers_arguments(model_dir, tokenizer, tmp_path):
    from datasets import Dataset
    from peft import LoraConfig

    result = train(
        GRPO(),
        model=str(model_dir),
        reward_funcs=tiny.spread_reward,
        args=trl_config("GRPO", output_dir=tmp_path / "run", max_steps=2, num_generations=4, max_completion_length=4),
        train_dataset=Dataset.from_list(tiny.QUESTIONS),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2, use_rslora=True),
    )
    adapter = json.loads((result.output_dir / "adapter_config.json").read_text())
    assert (adapter["r"], adapter["use_rslora"]) == (2, True)
    assert [line["epoch"] for line in result.metrics] == [2 / 6, 4 / 6]  # TRL's 8 completions, not our 8 prompts


@pytest.mark.parametrize(("algorithm", "name"), [(DPO(), "DPO"), (SFT(), "SFT")], ids=["dpo", "sft"])
def test_a_config_object_with_its_defaults_trains(algorithm, name, model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"completion": row["chosen"]} for row in tiny.PAIRS] if name == "SFT" else tiny.PAIRS
    result = train(algorithm, model=model_dir, train_dataset=rows, args=trl_config(name))
    assert len(result.metrics) == 3
    assert yaml.safe_load((result.output_dir / "config.yaml").read_text())["shuffle_dataset"]


CONFIGS = {
    "GRPO": GRPO,
    "DPO": DPO,
    "SFT": SFT,
    "KTO": KTO,
    "RLOO": RLOO,
    "Reward": RewardModel,
    "Distillation": Distill,
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("as_dict", [False, True], ids=["object", "to_dict"])
def test_the_defaults_of_each_of_trls_configs_are_accepted(name, as_dict):
    teacher = {"teacher_model_name_or_path": "t"} if name == "Distillation" else {}
    algorithm = CONFIGS[name](**teacher)
    config = trl_config(name, gradient_accumulation_steps=2)
    keywords = {"model": "m", "dataset": "d"} | ({"reward_funcs": "accuracy"} if algorithm.needs_rewards else {})
    values = read_call(algorithm, None, config.to_dict() if as_dict else config, keywords)
    settings = check_settings(algorithm, values)[1]
    training = settings.training
    assert settings.data.shuffle_dataset and training.dataloader_drop_last is None
    assert (training.per_device_train_batch_size, training.gradient_accumulation_steps) == (8, 2)
    assert training.learning_rate == config.learning_rate
    assert training.generation_batch_size is training.steps_per_generation is None


def test_what_a_config_object_was_given_is_translated():
    config = trl_config(
        "GRPO",
        use_vllm=True,
        vllm_server_port=9,
        lr_scheduler_type="cosine",
        eval_strategy="epoch",
        model_init_kwargs={"dtype": torch.bfloat16, "revision": "v2"},
        loss_type="cispo",
    )
    values = read_call(GRPO(), None, config, {})
    expected = {"rollout": "vllm", "lr_scheduler_type": "cosine", "eval_strategy": "epoch", "epsilon_high": 5}
    expected |= {"save_dtype": "bfloat16", "model_revision": "v2"}
    assert {name: values[name] for name in expected} == expected
    assert type(values["lr_scheduler_type"]) is str
    assert read_call(DPO(), None, trl_config("DPO", max_length=None), {})["max_length"] is None


def test_the_block_names_the_defaults_that_a_config_object_brings_unless_they_are_overridden():
    with pytest.warns(UserWarning, match="TRL's default -> --per_device_train_batch_size 8"):
        assert read_call(GRPO(), None, trl_config("GRPO"), {})["rollout"] == "torch"
    with pytest.warns(UserWarning) as caught:
        values = read_call(GRPO(), None, trl_config("GRPO"), {"prompts_per_step": 2, "vllm_server_base_url": "u"})
    assert "rollout" not in values
    assert not any("per_device_train_batch_size" in str(warning.message) for warning in caught)


def test_a_config_objects_default_leaves_that_of_the_users_algorithm():
    @dataclass(kw_only=True)
    class Own(DPO):
        beta: float = flag(0.7, "Its own")

    assert "beta" not in read_call(Own(), None, trl_config("DPO"), {})
    assert read_call(Own(), None, trl_config("DPO", beta=0.2), {})["beta"] == 0.2


def test_a_default_of_the_users_own_config_class_counts_as_given():
    import trl

    @dataclass
    class Own(trl.DPOConfig):
        warmup_ratio: float = 0.25
        eval_on_start: bool = False

    values = read_call(DPO(), None, Own(use_cpu=True, bf16=False), {})
    assert (values["warmup_steps"], values["eval_on_start"]) == (0.25, False)


def test_keywords_override_the_algorithm_which_overrides_args_which_override_the_file(tmp_path):
    names = ["top_k", "num_iterations", "num_generations", "max_completion_length"]
    file = tmp_path / "run.yaml"
    file.write_text(yaml.safe_dump(dict.fromkeys(names, 2) | {"per_device_train_batch_size": 2, "dataset_name": "old"}))
    algorithm = GRPO(**dict.fromkeys(names[2:], 4))
    keywords = {names[3]: 5, "model": "m", "train_dataset": "new", "reward_funcs": "accuracy"}
    for args in (dict.fromkeys(names[1:], 3), trl_config("GRPO", num_iterations=3, max_completion_length=3)):
        merged, settings = check_settings(algorithm, read_call(algorithm, file, args, keywords))
        assert [getattr(merged, name) for name in names] == [2, 3, 4, 5]
        assert (settings.training.per_device_train_batch_size, settings.data.dataset_name) == (2, "new")


def test_a_runs_config_repeats_it_in_python_once_its_objects_are_given_again(run, tokenizer, tmp_path):
    first = run(DPO(beta=0.3))
    config = first.output_dir / "config.yaml"
    with pytest.raises(UserError, match=r"(?s)model_name_or_path was a Python object.*dataset_name was"):
        train(DPO(), config=config)
    objects = {"model": tiny.make_model(), "processing_class": tokenizer, "train_dataset": tiny.PAIRS}
    again = train(DPO(), config=config, output_dir=tmp_path / "again", **objects)
    assert again.metrics[0]["grad_norm"] == first.metrics[0]["grad_norm"]


def test_an_algorithms_own_flag_called_config_or_args_stays_its_own():
    @dataclass(kw_only=True)
    class Own(DPO):
        config: str = flag("", "Its own")
        args: int = flag(0, "Its own")

    assert read_call(Own(), "text", 3, {}) == {"config": "text", "args": 3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": {"seed": 1}}, "Give a dict as `args`"),
        ({"args": "run.yaml"}, "A file is `config`"),
        ({"dataset": "a", "train_dataset": "b"}, "dataset_name is given twice"),
        ({"train_datset": "a"}, "Did you mean train_dataset"),
    ],
)
def test_a_mistake_in_the_call_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        train(DPO(), **arguments)


CALLBACKS = """
from algos import Callback

class Stop(Callback):
    def on_step(self, metrics):
        return metrics["step"] == 2

class Write(Callback):
    def __init__(self, text):
        self.text = text

    def on_end(self, output_dir):
        (output_dir / "note.txt").write_text(self.text)

write = Write("done")
"""


@pytest.fixture
def command(model_dir, jsonl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hooks.py").write_text(CALLBACKS)
    (tmp_path / "broken.py").write_text("1 / 0\n")
    return f"--model {model_dir} --dataset {jsonl(tiny.PAIRS)} --output_dir run --max_steps 5 --use_cpu".split()


def test_a_command_runs_the_callbacks_that_it_names_and_its_config_keeps_them(command, tmp_path):
    DPO.main([*command, "--callbacks", "hooks.py:Stop", "hooks.py:write"])
    DPO.main(["--config", "run/config.yaml", "--output_dir", "again"])
    for folder in (tmp_path / "run", tmp_path / "again"):
        assert len((folder / "metrics.jsonl").read_text().splitlines()) == 2
        assert (folder / "note.txt").read_text() == "done"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py:Stop", "no Python file 'absent.py'"),
        ("hooks.py:Absent", "has no 'Absent'"),
        ("hooks.py:Write", "missing a required argument: 'text'"),
        ("broken.py:Stop", "ZeroDivisionError"),
        ("transformers:TrainerCallback", "is not an algos.Callback"),
        ("hooks.py", "takes file.py:Class"),
    ],
)
def test_a_callback_that_cannot_be_made_stops_the_command_before_it_writes(command, name, message, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        DPO.main([*command, "--callbacks", name])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
