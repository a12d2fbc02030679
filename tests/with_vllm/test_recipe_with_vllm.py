"""A recipe with `use_vllm` samples with vLLM, in the process or on a server."""

from urllib.parse import urlsplit

import pytest
import yaml

from tests import plain
from tests.peer_recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore:TRL's settings")


def assert_two_steps_with(rollout, model_dir, folder, flags=""):
    recipe = RECIPES["reasoning"]
    recipe.algorithm.main([*recipe.command(model_dir, folder), "--max_steps", "2", *flags.split()])
    assert yaml.safe_load((folder / "run/config.yaml").read_text())["rollout"] == rollout
    differences = [
        line["sampling/sampling_logp_difference/mean"] for line in plain.read_lines(folder / "run/metrics.jsonl")
    ]
    assert len(differences) == 2
    assert all(0 < difference < 0.1 for difference in differences)  # which only another engine's log-probs give


def test_use_vllm_starts_an_engine_in_the_process(model_dir, tmp_path):
    assert_two_steps_with("vllm", model_dir, tmp_path)


def test_vllm_mode_server_reaches_the_host_and_port(server, model_dir, tmp_path):
    address = f"--vllm_server_host 127.0.0.1 --vllm_server_port {urlsplit(server.url).port}"
    assert_two_steps_with("vllm-server", model_dir, tmp_path, f"--vllm_mode server {address}")
