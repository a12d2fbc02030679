"""The examples, at tiny size. Those that extend the library are tested beside what they extend."""

import json
import os
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO, ReMax
from examples.reward import shows_its_work
from tests import plain
from tests.ranks import free_port
from tests.recipes import EXAMPLES, launch, tiny_size

RECIPES = {"gsm8k_grpo": GRPO, "gsm8k_remax": ReMax, "preferences_dpo": DPO, "preferences_lora": DPO}


def assert_trained(folder):
    rows = plain.read_lines(folder / "run/metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 1, 2, 2]
    assert (folder / "run/report.html").exists()
    AutoModelForCausalLM.from_pretrained(folder / "run")
    return rows


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("recipes/*")), ids=lambda path: path.stem)
def test_a_recipe(path, model_dir, tmp_path):
    algorithm = RECIPES[path.stem]
    algorithm.main(["--config", str(path), *tiny_size(model_dir, tmp_path, pairs=algorithm is DPO)])
    assert_trained(tmp_path)
    assert (tmp_path / "run/adapter_config.json").exists() == ("lora" in path.stem)


def test_the_reward(model_dir, tmp_path):
    assert shows_its_work(["1 + 1 = 2\nso\n2*2=4", "none"], lambda *_: None) == [2 / 3, 0]
    rewards = ["--reward_funcs", "accuracy", f"{EXAMPLES}/reward.py:shows_its_work", "--reward_weights", "1", "0.1"]
    GRPO.main(["--config", f"{EXAMPLES}/recipes/gsm8k_grpo.yaml", *tiny_size(model_dir, tmp_path), *rewards])
    assert {"rewards/shows_its_work/mean", "equations"} < assert_trained(tmp_path)[1].keys()


@pytest.mark.parametrize("name", ["fsdp2", "zero3"])
def test_a_sharded_launch(name, model_dir, tmp_path, capfd):
    flags = tiny_size(model_dir, tmp_path, pairs=name == "zero3")
    assert launch(f"{name}.sh", flags, RANKS="2", MASTER_PORT=str(free_port())).wait(300) == 0
    assert "A rank holds 5" in capfd.readouterr().err
    assert_trained(tmp_path)


def test_two_nodes(model_dir, tmp_path, capfd):
    flags = tiny_size(model_dir, tmp_path)
    where = {"NODES": "2", "RANKS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [launch("multi_node.sh", flags, NODE=node, **where) for node in "01"]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert "A rank holds 5" in capfd.readouterr().err
    assert_trained(tmp_path)


def test_the_pipeline(model_dir, tmp_path):
    variables = os.environ | {"MODEL": str(model_dir), "STEPS": "1", "PYTHON": sys.executable}
    subprocess.run([EXAMPLES / "pipeline.sh", tmp_path], env=variables, check=True)
    assert "rewards/reward/mean" in plain.read_lines(tmp_path / "grpo/metrics.jsonl")[0]
    results = json.loads((tmp_path / "evaluate-grpo/results.json").read_text())
    assert results.keys() > {"reward", "reward_stderr", "pass@4", "rewards/regex_format/mean"}
