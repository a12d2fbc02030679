"""The policy's weights reach SGLang in each way, and GRPO trains on its samples."""

import socket

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from algos import GRPO, RunError
from rollout import Request, Sampling
from rollout.conformance import check
from rollout.engines.sglang.sglang_server import SglangServer
from rollout.options import RolloutOptions
from sharding import UserError
from sharding.options import Lora, SharderOptions
from tests import plain
from tests.agents.replay import EPISODE_SETTINGS, Chatter, FlakyChatter, grpo_loss
from tests.ranks import free_port
from tests.sharding.layouts import Outcome, job

MAX = "sampling/sampling_logp_difference/max"
WITH_ENVIRONMENT = {"environment": Chatter, "reward_funcs": [], **EPISODE_SETTINGS}


def passed(url, model, sharding="auto", lora=None, **flags):
    options = RolloutOptions(vllm_server_base_url=url, vllm_server_timeout=5, **flags)
    arguments = ("sglang-server", str(model), options, sharding, SharderOptions(use_cpu=True, lora=lora))
    return lambda: len(list(check(*arguments, filters=False, seeds=False)))


def by_broadcast():
    return {"sglang_broadcast_weights": True, "vllm_group_port": free_port()}


@pytest.fixture(autouse=True)
def _gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def gaps(metrics):
    return [row[MAX] for row in metrics if MAX in row]


@pytest.mark.parametrize("episodes", [{}, WITH_ENVIRONMENT], ids=["one turn", "environment"])
@pytest.mark.parametrize("use_peft", [False, True], ids=["full", "lora"])
def test_grpo_trains_under_fsdp2(two_ranks, on_sglang, model_dir, load_model, tmp_path, use_peft, episodes):
    settings = {"sharding": "fsdp2", "use_peft": use_peft, "learning_rate": 0.01, "prompts_per_step": 3}
    work = job(GRPO(num_generations=4), model_dir, tmp_path, **settings | episodes | on_sglang)
    found = Outcome(tmp_path, two_ranks(work))
    assert [held["policy"] for held in found.held] == pytest.approx([0.5, 0.5], abs=0.02)
    assert len(gaps(found.metrics)) == 3
    assert max(gaps(found.metrics)) < 1e-3
    assert not list(tmp_path.glob(".vllm*"))

    # With weights that had not been updated, that gap would have been far larger.
    ids = list(range(40, 60))
    trained = AutoModelForCausalLM.from_pretrained(tmp_path)
    change = plain.logps(trained, [5, 6], ids) - plain.logps(load_model(), [5, 6], ids)
    assert change.abs().max() > 0.1


def test_an_update_on_episodes_is_a_plain_replay_of_the_log(run, on_sglang, load_model):
    found = run(GRPO(), prompts_per_step=4, **WITH_ENVIRONMENT | on_sglang | {"environment": FlakyChatter})
    assert len({line["episode"]["turns"] for line in found.samples}) > 1
    found.assert_update(
        lambda model: grpo_loss(model, found.samples, EPISODE_SETTINGS["num_generations"]), load_model()
    )


def test_batches_that_are_sampled_ahead_come_from_older_weights(run, on_sglang):
    found = run(GRPO(num_generations=4), max_staleness=2, max_steps=4, learning_rate=0.05, **on_sglang)
    assert [gap > 0.01 for gap in gaps(found.metrics)] == [False, True, True, True]
    assert {(line["step"], line["policy_version"]) for line in found.samples} == {(1, 0), (2, 0), (3, 0), (4, 1)}


def test_new_weights_flush_a_long_prompt_from_the_cache(open_rollout, on_sglang, replies):
    requests = [Request(list(range(140, 320)), [None], 1)]
    with open_rollout(**on_sglang) as rollout:
        rollout.generate(requests, Sampling())
        rollout.generate(requests, Sampling())
        rollout.weights_changed()
        rollout.generate(requests, Sampling())
    assert [reply["cached_tokens"] for reply in replies] == [0, 179, 0]


@pytest.mark.parametrize("removed", ["load_weights", "flush_cache"])
def test_the_check_fails_without(url, model_dir, monkeypatch, removed):
    only_once = iter([getattr(SglangServer, removed)])
    monkeypatch.setattr(SglangServer, removed, lambda *given: next(only_once, lambda *_: True)(*given))
    with pytest.raises(AssertionError, match="are the weights stale"):
        passed(url, model_dir)()


@pytest.mark.parametrize(
    ("flags", "transfer"),
    [
        ({"use_rslora": True}, "as a LoRA adapter"),
        (
            {"lora_target_modules": ["q_proj", "v_proj", "gate_proj"]},
            "as a LoRA adapter",
        ),  # parts of its fused matrices
        ({"use_dora": True}, "through a shared folder"),
    ],
)
def test_an_adapter_goes_by_itself_or_merged(run, on_sglang, server, model_dir, caplog, flags, transfer):
    caplog.set_level("INFO")
    run(GRPO(num_generations=4), max_steps=2, **on_sglang)  # which leaves other weights than the adapter's base
    found = run(GRPO(num_generations=4), model=model_dir, max_steps=3, learning_rate=0.05, **flags, **on_sglang)
    assert f"Weights go {transfer}" in [message for message in caplog.messages if "Weights go" in message][-1]
    assert max(gaps(found.metrics)) < 1e-3
    adapter = load_file(found.output_dir / "adapter_model.safetensors")
    assert max(weight.abs().max() for name, weight in adapter.items() if "lora_B" in name) > 1e-3
    assert len(server.client.get("/v1/models")["data"]) == 1


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["q_proj"], "without one on v_proj"), (["up_proj"], "without one on gate_proj"), ([".*o_proj"], "no regex")],
)
def test_an_adapter_that_sglang_cannot_run_is_refused(run, on_sglang, model_dir, targets, message):
    with pytest.raises(UserError, match=message):
        run(GRPO(), model=model_dir, lora_target_modules=targets, **on_sglang)


def test_sglang_conforms_on_sharded_ranks_with_an_adapter(two_ranks, url, model_dir):
    assert two_ranks(passed(url, model_dir, "fsdp2", Lora())) == [2, 2]


def test_sglang_conforms_on_sharded_ranks_with_weights_by_broadcast(two_ranks, url, model_dir):
    conforms = passed(url, model_dir, "fsdp2", **by_broadcast())

    def in_several_buckets_and_without_a_folder():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rollout.engines.sglang.broadcast_transfer.BUCKET_BYTES", 30_000)
            patch.setattr(SglangServer, "load_weights", None)
            return conforms()

    assert two_ranks(in_several_buckets_and_without_a_folder) == [2, 2]


def test_a_broadcast_recovers_from_an_update_that_a_killed_run_has_left_open(run, on_sglang, server, caplog):
    server.client.post("/begin_weight_update", {})
    found = run(GRPO(num_generations=4), max_steps=2, learning_rate=0.05, **by_broadcast(), **on_sglang)
    assert "has not got the weights by broadcast" in caplog.text
    assert max(gaps(found.metrics)) < 1e-3


def test_a_busy_port_for_the_broadcast_stops_the_run(run, on_sglang):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(RunError, match="a free --server_group_port"):
        run(GRPO(), **by_broadcast() | {"vllm_group_port": busy.getsockname()[1]}, **on_sglang)
