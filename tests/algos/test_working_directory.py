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


def test_an_adapter_names_its_base_from_any_folder(tmp_path):
    trained(DPO(), AutoModelForCausalLM.from_pretrained("model"), "run", max_steps=1, use_peft=True)
    config = json.loads((tmp_path / "run/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "model")
