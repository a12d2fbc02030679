"""The conformance check on the Rollouts that need no vLLM, and the choice of a Rollout."""

from dataclasses import replace

import pytest
import torch

from examples.engine import SecondCopy
from rollout.conformance import check
from rollout.engines.registry import find_rollout
from rollout.options import RolloutOptions
from rollout.turn_conformance import TurnCheckingManager
from sharding import UserError
from sharding.options import SharderOptions

OUTSIDE = "examples.engine:SecondCopy"
ON_CPU = SharderOptions(use_cpu=True)


@pytest.mark.parametrize("name", ["torch", OUTSIDE])
def test_a_rollout_conforms(model_dir, name):
    assert len(list(check(name, str(model_dir), sharder_options=ON_CPU))) == 3


def test_an_outside_rollout_conforms_on_sharded_ranks(two_ranks, model_dir):
    assert [len(x) for x in two_ranks(lambda: list(check(OUTSIDE, str(model_dir), filters=False)))] == [2, 2]


def test_a_rollout_that_ignores_top_p_fails(model_dir, monkeypatch):
    monkeypatch.setattr("transformers.TopPLogitsWarper", lambda _: lambda ids, scores: scores)
    with pytest.raises(AssertionError, match=r"top_p=0\.3"):
        list(check(OUTSIDE, str(model_dir), sharder_options=ON_CPU))


def test_a_rollout_that_forgets_an_episodes_history_fails(model_dir, monkeypatch):
    monkeypatch.setattr("rollout.interface.context_of", lambda turn, turns: turns.requests[turn.request].prompt_ids)
    with pytest.raises(AssertionError, match="A turn"):
        list(check(OUTSIDE, str(model_dir), sharder_options=ON_CPU, filters=False))


@pytest.mark.parametrize(
    ("device", "installed", "url", "expected"),
    [
        ("cpu", True, None, "TorchRollout"),
        ("cuda", False, None, "TorchRollout"),
        ("cuda", True, None, "ColocatedVllmRollout"),
        ("cpu", False, "http://127.0.0.1:1", "VllmServerRollout"),
    ],
)
def test_auto_says_what_it_takes(monkeypatch, caplog, device, installed, url, expected):
    caplog.set_level("INFO")
    monkeypatch.setattr("rollout.engines.registry.find_spec", lambda _: installed or None)
    assert find_rollout(RolloutOptions(vllm_server_base_url=url), torch.device(device)).__name__ == expected
    assert "--rollout auto takes" in caplog.text


def test_an_outside_class_is_found():
    assert find_rollout(RolloutOptions(rollout=OUTSIDE), torch.device("cpu")) is SecondCopy
    with pytest.raises(UserError, match="takes auto, torch, vllm, vllm-server, sglang-server or module:Class"):
        find_rollout(RolloutOptions(rollout="sglang"), torch.device("cpu"))


def test_a_rollout_that_stops_too_early_fails(model_dir, monkeypatch):
    assert list(check(OUTSIDE, str(model_dir), sharder_options=ON_CPU))[-1] == "sampling settings, stop strings"
    complete = SecondCopy.complete

    def shorter(self, request, *arguments):
        return complete(self, replace(request, max_tokens=1) if self.setup.stop_strings else request, *arguments)

    monkeypatch.setattr(SecondCopy, "complete", shorter)
    with pytest.raises(AssertionError, match="does not end at the first of"):
        list(check(OUTSIDE, str(model_dir), sharder_options=ON_CPU))


@pytest.mark.parametrize("indices", [[0, 1], [0, 1, 2, 2]], ids=["left out", "twice"])
def test_a_rollout_that_does_not_hand_over_each_group_once_fails(model_dir, monkeypatch, indices):
    def generate_groups(self, requests, sampling, on_group):
        results = self.generate(requests, sampling)
        for index in indices:
            on_group(index, results[index])

    monkeypatch.setattr(SecondCopy, "generate_groups", generate_groups)
    monkeypatch.setattr(TurnCheckingManager, "generate", TurnCheckingManager.call_generate)
    with pytest.raises(AssertionError, match="does not hand over each group once"):
        list(check(OUTSIDE, str(model_dir), sharder_options=ON_CPU, filters=False))


def test_without_seeds_a_rollout_that_forgets_an_episodes_history_still_fails(model_dir, monkeypatch):
    monkeypatch.setattr("rollout.interface.context_of", lambda turn, turns: turns.requests[turn.request].prompt_ids)
    with pytest.raises(AssertionError, match="Log-probs are off"):
        list(check(OUTSIDE, str(model_dir), sharder_options=ON_CPU, filters=False, seeds=False))
