"""Runs that the release stopped part-way go on to the result of its unbroken runs."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.released.plugins import RemoteCopy
from tests.released.tools import HERE, assert_none, differences, read_json, read_lines, run_command, users_folder

STORED = HERE / "stored/format_1"
NAMES = ["lora", "reused_samples", "sampled_ahead"]


@pytest.fixture(autouse=True)
def _in_users_folder(tmp_path):
    with users_folder(tmp_path):
        yield


def stored_state(name):
    [path] = STORED.glob(f"{name}/run/checkpoint-*/state.json")
    return read_json(path)


def assert_same_weights(path, released_path):
    torch.testing.assert_close(load_file(path), load_file(released_path), rtol=0, atol=1e-5)


def assert_resumes_to_the_unbroken_run(name, weights_file="model.safetensors"):
    shutil.copytree(STORED / name / "run", "run")
    rows_before = read_lines("run/metrics.jsonl")
    run_command("algos.grpo --config run/config.yaml --resume_from_checkpoint")

    # A run that started afresh would come to the same result, but with other timings in these rows.
    assert read_lines("run/metrics.jsonl")[: len(rows_before)] == rows_before
    unbroken = STORED / name / "unbroken"
    for log in ("completions.jsonl", "metrics.jsonl"):
        assert_none(differences(read_lines(f"run/{log}"), read_lines(unbroken / log), log))
    assert_same_weights(Path("run", weights_file), unbroken / weights_file)


def test_a_lora_run_resumes():
    assert_resumes_to_the_unbroken_run("lora", "adapter_model.safetensors")


def test_a_run_resumes_amid_reused_samples():
    groups = stored_state("reused_samples")["groups"]
    completions = [completion for group in groups for completion in group["completions"]]
    assert completions
    for field in ("old_logps", "ref_logps", "gap"):
        assert all(completion[field] for completion in completions)
    assert_resumes_to_the_unbroken_run("reused_samples")


def test_a_run_resumes_with_the_samples_that_it_drew_ahead(monkeypatch):
    monkeypatch.setattr(RemoteCopy, "seeds_drawn", [])
    assert_resumes_to_the_unbroken_run("sampled_ahead")

    state = stored_state("sampled_ahead")
    stored_ids = [completion["ids"] for completions in state["ahead"]["results"] for completion in completions]
    next_step = [row for row in read_lines("run/completions.jsonl") if row["step"] == state["step"] + 1]
    assert stored_ids
    assert [row["completion_ids"] for row in next_step] == stored_ids

    stored_seeds = {seed for request in state["ahead"]["requests"] for seed in request["seeds"]}
    assert RemoteCopy.seeds_drawn
    assert stored_seeds.isdisjoint(RemoteCopy.seeds_drawn)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_exports_to_the_released_weights(name):
    shutil.copytree(STORED / name / "run", "run")
    run_command("algos.export run exported --merge")
    assert_same_weights("exported/model.safetensors", STORED / name / "exported.safetensors")
