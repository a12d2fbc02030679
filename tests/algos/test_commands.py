"""The command line, config.yaml, the example and the demo."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO, OnlineAlgorithm, ReMax, demo, train
from algos.config.command_line import parse
from algos.config.settings import Settings
from examples.rloo import RLOO
from sharding import UserError
from tests import plain, tiny

ROOT = Path(__file__).parents[2]
ONLINE = "--reward_funcs rewards.py:length accuracy --num-generations 2 --max_completion_length=6"


def python(arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, *arguments.split()], cwd=cwd, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "command",
    [f"-m algos.grpo {ONLINE}", f"-m algos.remax {ONLINE}", f"{ROOT}/examples/rloo.py {ONLINE}", "-m algos.dpo"],
    ids=["grpo", "remax", "rloo", "dpo"],
)
def test_a_command_trains_and_shows_its_progress(command, model_dir, tmp_path, jsonl):
    jsonl([pair | question for pair, question in zip(tiny.PAIRS, tiny.QUESTIONS, strict=True)])
    # This file comes before our package on the path.
    (tmp_path / "rewards.py").write_text("def length(completions):\n    return [len(text) for text in completions]\n")
    done = python(f"{command} --model {model_dir} --dataset rows.jsonl --max_steps 2 --learning_rate 1e-3", tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"2/2 \[\d\d:\d\d<\d\d:\d\d.*(reward|loss) \d", done.stderr)
    assert "packed path" in done.stderr
    assert "RuntimeWarning" not in done.stderr
    [folder] = (tmp_path / "runs").iterdir()
    assert not torch.equal(
        plain.weights(AutoModelForCausalLM.from_pretrained(folder)), plain.weights(tiny.make_model())
    )


@pytest.mark.parametrize("module", ["grpo", "remax", "dpo"])
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--learning_rat 1", 2)])
def test_flags_are_parsed_before_torch_is_imported(module, flag, status, tmp_path):
    done = python(f"-X importtime -m algos.{module} {flag}", tmp_path)
    assert done.returncode == status
    assert "learning_rate" in done.stdout + done.stderr
    assert not re.search(r"\| +(torch|transformers)$", done.stderr, re.MULTILINE)
    assert "Traceback" not in done.stderr


def test_a_script_whose_own_rewards_module_collides_is_told_the_file(tmp_path):
    (tmp_path / "rewards.py").write_text("def mine(completions): ...\n")
    (tmp_path / "script.py").write_text("from rewards import mine\nfrom algos import train\n")
    last = python("script.py", tmp_path).stderr.splitlines()[-1]
    assert last == f"ImportError: {tmp_path / 'rewards.py'} has the name of policy-zoo's package `rewards`. Rename it."


def settings_of(**values):
    return Settings.from_flags(values)


def test_every_spelling_of_a_flag():
    given = parse(
        GRPO, ["--top-k=3", "--mask_truncated_completions", "--dynamic-sampling", "true", "--scale_rewards", "False"]
    )
    assert GRPO(**given) == GRPO(top_k=3, mask_truncated_completions=True, dynamic_sampling=True, scale_rewards="none")
    assert DPO(**parse(DPO, ["--loss_type", "ipo", "sft", "--max_length", "none"])) == DPO(
        loss_type=["ipo", "sft"], max_length=None
    )
    settings = Settings.from_flags(
        parse(DPO, ["--model", "a-b", "--dataset=c-d", "--no-shuffle-dataset", "--bf16", "false"])
    )
    assert settings == settings_of(model_name_or_path="a-b", dataset_name="c-d", shuffle_dataset=False, bf16=False)
    assert DPO(**parse(DPO, ["--loss_type", "ipo", "sft", "--loss_weights", "1", "-1e-2"])).loss_weights == [1, -0.01]


def test_flags_override_the_file(tmp_path):
    (tmp_path / "run.yaml").write_text("model: m\ndataset: d\nlearning-rate: 1e-5\nseed: 1\nprompts_per_step: 3\n")
    given = parse(DPO, ["--seed", "2", "--config", str(tmp_path / "run.yaml"), "--gradient_accumulation_steps", "2"])
    assert Settings.from_flags(given) == settings_of(
        model_name_or_path="m", dataset_name="d", learning_rate=1e-5, seed=2, gradient_accumulation_steps=2
    )


@pytest.mark.parametrize(("algorithm", "rows"), [(GRPO(num_generations=4), 2), (DPO(), 6)], ids=["grpo", "dpo"])
def test_trls_batch_size_is_translated(run, caplog, algorithm, rows):
    found = run(algorithm, prompts_per_step=None, per_device_train_batch_size=2, gradient_accumulation_steps=3)
    assert found.metrics[0]["epoch"] == rows / 6
    assert f"--prompts_per_step {rows}" in caplog.text


@pytest.mark.parametrize("algorithm", [GRPO(beta=0.1, top_k=9), ReMax(gamma=0.9), DPO(max_length=None)], ids=type)
def test_config_yaml_holds_every_setting_and_repeats_the_run(run, model_dir, tmp_path, jsonl, algorithm):
    data = jsonl(tiny.PAIRS)
    first = run(algorithm, model=model_dir, tokenizer=None, dataset=data, shuffle_dataset=True, seed=7).output_dir
    names = {item.name for item in fields(algorithm)} | settings_of(
        model_name_or_path="m", dataset_name="d"
    ).flag_values().keys()
    assert set(yaml.safe_load((first / "config.yaml").read_text())) == names | {"algorithm"}
    algorithm.main(["--config", str(first / "config.yaml"), "--output_dir", str(tmp_path / "again")])
    assert (tmp_path / "again/model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()


def test_a_config_of_python_objects_or_another_algorithm_is_refused(run):
    config = ["--config", str(run(DPO()).output_dir / "config.yaml")]
    with pytest.raises(UserError, match="Python object"):
        parse(DPO, config)
    with pytest.raises(UserError, match="is for DPO"):
        parse(GRPO, config)


@pytest.mark.parametrize(
    ("algorithm", "flags", "message"),
    [
        (GRPO, "", "needs --reward_funcs"),
        (GRPO, "--reward_funcs accuracy", "has no `answer` or `solution`"),
        (GRPO, "--num_generations 1", "at least 2"),
        (GRPO, "--temperature 0", "above 0"),
        (GRPO, "--top_k 1.5", "a whole number"),
        (GRPO, "--beta nan", "a number"),
        (GRPO, "--loss_type sigmoid", "one of dapo, grpo"),
        (ReMax, "--num_iterations 2", "no setting 'num_iterations'"),
        (DPO, "--reward_funcs accuracy", "takes no --reward_funcs"),
        (DPO, "--loss_weights 1 2", "one value for each"),
        (DPO, "--bf16 maybe", "true or false"),
        (DPO, "--seed", "expected one argument"),
        (DPO, "--max_steps 0", "at least 1"),
        (DPO, "--prompts_per_step 2 --per_device_train_batch_size 2", "Use one way"),
        (DPO, "--dataset absent.jsonl", "no file or folder"),
        (DPO, "--config absent.yaml", "Cannot read --config"),
        (DPO, "--model .", "Cannot load a model"),
        (DPO, "--tokenizer .", "Cannot load a tokenizer"),
        (DPO, "--prompt_column absent", "no column 'absent'"),
        (DPO, "--lora_target_modules q_proj absent", "no module 'absent'"),
        (DPO, "--lora_target_modules norm", "Cannot add LoRA"),
        (DPO, "--eval_fraction 0.2 --eval_strategy no", "never use"),
        (DPO, "--dataset_train_split validation", "no 'validation' split"),
        (DPO, "--router_aux_loss_coef 1", "no router loss"),
    ],
)
def test_a_users_fault_exits_with_2_and_writes_nothing(
    algorithm, flags, message, model_dir, jsonl, capsys, monkeypatch
):
    data = jsonl(tiny.PAIRS)
    monkeypatch.chdir(data.parent)
    with pytest.raises(SystemExit) as exit_:
        algorithm.main(f"--model {model_dir} --dataset {data} {flags}".split())
    assert exit_.value.code == 2
    assert message in capsys.readouterr().err
    assert list(data.parent.iterdir()) == [data]


def test_python_mistakes_are_named(run):
    class Undecorated(OnlineAlgorithm):
        scale: float = 1.0
        advantages = GRPO.advantages

    with pytest.raises(UserError, match="@dataclass"):
        Undecorated()
    with pytest.raises(UserError, match="Did you mean max_steps"):
        train(DPO(), max_step=1)
    with pytest.raises(UserError, match="an instance of an Algorithm, such as GRPO"):
        train(GRPO)
    with pytest.raises(UserError, match="model's tokenizer"):
        run(DPO(), model=tiny.make_model(vocab_size=50))


def test_settings_with_a_surprising_effect_warn():
    with pytest.warns(UserWarning, match="no effect"):
        DPO(label_smoothing=0.1)
    with pytest.warns(UserWarning, match="epsilon_high"):
        GRPO(loss_type="cispo")
    given = {"model_name_or_path": "m", "dataset_name": "d"}
    with pytest.warns(UserWarning, match="--eval_steps has no effect"):
        settings_of(**given, eval_strategy="epoch", eval_steps=2)
    with pytest.warns(UserWarning, match="--lora flags have no effect"):
        assert settings_of(**given, use_peft=False, lora_r=4).sharder.lora is None


def test_the_rloo_example_has_rloos_gradient(run):
    found, model = run(RLOO()), tiny.make_model()
    rewards = torch.tensor([sample["reward"] for sample in found.samples]).view(3, 4)
    advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 3).flatten()
    totals = torch.stack([plain.logps(model, s["prompt_ids"], s["completion_ids"]).sum() for s in found.samples])
    found.assert_update(lambda _: -(advantages * totals).mean(), model)


def test_the_demo_runs_on_distinct_questions(model_dir, tmp_path, monkeypatch, capsys):
    rows = demo.sums()
    assert len({row["prompt"] for row in rows}) == len(rows)
    assert all(eval(row["prompt"][8:-1]) == row["answer"] for row in rows)
    assert demo.right_and_stopped(["1", "1", "2"], [[0] * 5, [0] * 20, [0] * 5], [1, 1, 1]) == [1, 0, 0]
    monkeypatch.setattr(sys, "argv", f"demo --model {model_dir} --max_steps 1 --output_dir {tmp_path}".split())
    demo.main()
    assert re.search(r"right and stopped: before 0\.\d+, after 0\.\d+", capsys.readouterr().out)
