"""A run's relative paths keep their meaning when a user's code changes the working directory."""

import json
import os
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from algos import DPO
from tests import tiny
from tests.checkpoints.tools import ALGORITHMS, outcome, steps_kept, trained

REMAX = ALGORITHMS["remax"]


@pytest.fixture(autouse=True)
def _in_a_users_folder(model_dir, tmp_path, monkeypatch):
    shutil.copytree(model_dir, tmp_path / "model")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)


def test_a_reward_that_changes_folder_does_not_move_the_output(tmp_path):
    def wanders(completion_ids):
        os.chdir(tmp_path / "elsewhere")
        return tiny.spread_reward(completion_ids)

    settings = {"reward_funcs": [wanders], "metric_for_best_model": "reward", "load_best_model_at_end": True}
    trained(REMAX, "model", "run", max_steps=4, **settings)
    result = trained(REMAX, "model", "resumed", max_steps=4, resume_from_checkpoint="run/checkpoint-2", **settings)
    assert (Path.cwd(), result.output_dir) == (tmp_path, Path("resumed"))
    assert list((tmp_path / "elsewhere").iterdir()) == []
    assert steps_kept(tmp_path / "run") == [2, 4]
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_that_changes_folder_as_it_is_imported_moves_no_path(tmp_path, jsonl, workers):
    trained(DPO(), "model", "adapter", max_steps=1, use_peft=True)
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "model"}))
    Path("elsewhere/score.txt").write_text("0.5")
    Path("first.py").write_text(
        "import os, pathlib\nos.chdir('elsewhere')\n"
        "def score(completions):\n    return [float(pathlib.Path('score.txt').read_text())] * len(completions)\n"
    )
    Path("second.py").write_text("def length(completions):\n    return [len(text) for text in completions]\n")
    settings = {"reward_funcs": ["first.py:score", "second.py:length"], "reward_workers": workers}
    settings |= {"dataset": jsonl(tiny.QUESTIONS).name, "ref_model": "model"}

    trained(REMAX, "adapter", "run", max_steps=2, **settings)
    result = trained(REMAX, "adapter", "run", max_steps=3, resume_from_checkpoint="run/checkpoint-2", **settings)
    assert [row["rewards/score/mean"] for row in result.metrics if "loss" in row] == [0.5] * 3
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["score.txt"]


def test_an_adapter_names_its_base_from_any_folder(tmp_path):
    trained(DPO(), AutoModelForCausalLM.from_pretrained("model"), "run", max_steps=1, use_peft=True)
    config = json.loads((tmp_path / "run/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "model")
