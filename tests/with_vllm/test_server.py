"""A stock `vllm serve`. The tests share one, and the last kills it."""

import itertools
import os
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch

from algos import GRPO, ReMax, RunError
from rollout.conformance import check
from rollout.engines.vllm import weight_transfer
from rollout.engines.vllm.http_client import VllmClient
from rollout.engines.vllm.server_rollout import VllmServerRollout
from rollout.options import RolloutOptions
from rollout.scripted_turns import ScriptedTurns
from sharding import UserError
from sharding.options import Lora, SharderOptions
from tests import plain, tiny
from tests.ranks import free_port
from tests.recipes import launch, tiny_size
from tests.sharding.layouts import deepspeed_json, job
from tests.with_vllm.conftest import NEARLY_A_BLOCK, ON_CPU

MAX = "sampling/sampling_logp_difference/max"


@pytest.fixture(scope="module")
def server(serving, model_dir):
    """With sampling defaults of its own, which must have no effect."""
    defaults = '--override-generation-config {"top_k":1,"min_p":0.9,"repetition_penalty":3.0}'
    with serving(model_dir, f"{ON_CPU} --enable-lora --enable-prompt-tokens-details {defaults}") as server:
        yield server


@pytest.fixture
def remote(server, model_dir):
    return {"model": model_dir, "vllm_server_base_url": server[0], "learning_rate": 0.05, "max_steps": 3}


def passed(url, model, sharding="auto", filters=False, **sharder_options):
    options = RolloutOptions(vllm_server_base_url=url), sharding, SharderOptions(**sharder_options), filters
    return lambda: len(list(check("vllm-server", str(model), *options)))


def test_the_example_launch_script_trains(model_dir, tmp_path):
    variables = {"MODEL": str(model_dir), "PORT": str(free_port()), "SERVE_FLAGS": ON_CPU}
    assert launch("vllm_server.sh", tiny_size(model_dir, tmp_path), **variables).wait(600) == 0
    assert "After (step 2)" in (tmp_path / "run/report.html").read_text()
    assert plain.read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 2


def test_the_server_conforms_in_one_process(server, model_dir):
    assert passed(server[0], model_dir, filters=True)() == 3


def test_the_server_ends_samples_at_stop_strings(server, assert_stops_as_torch_does):
    assert_stops_as_torch_does(vllm_server_base_url=server[0])


def test_an_update_on_episodes_is_a_plain_replay_of_the_log(server, assert_episodes_replay):
    assert_episodes_replay(vllm_server_base_url=server[0], max_sequences_in_flight=5)


def test_turns_start_while_another_runs_and_find_their_history_in_the_prefix_cache(server, serve_turns, monkeypatch):
    post = VllmClient.post
    cached_tokens = []
    first_episode_has_ended = threading.Event()

    def holding_the_second_episode(self, route, body=None, **options):
        reply = post(self, route, body, **options)
        if route == "/v1/completions" and body["prompt"][0] == 7:
            assert first_episode_has_ended.wait(60)
        elif route == "/v1/completions":
            cached_tokens.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
            if len(cached_tokens) == 3:
                first_episode_has_ended.set()
        return reply

    monkeypatch.setattr(VllmClient, "post", holding_the_second_episode)
    queue = ScriptedTurns([NEARLY_A_BLOCK, replace(NEARLY_A_BLOCK, prompt_ids=[7])], delays=[0])
    serve_turns(queue, vllm_server_base_url=server[0])
    assert cached_tokens == [0, 0, 128]


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", ["fsdp2", "zero3"])
def test_the_server_conforms_on_sharded_ranks(two_ranks, server, model_dir, tmp_path, sharding, lora):
    json = deepspeed_json(tmp_path, 3) if sharding == "zero3" else None
    assert two_ranks(passed(server[0], model_dir, sharding, lora=lora, deepspeed=json)) == [2, 2]


@pytest.mark.parametrize("removed", ["/collective_rpc", "/reset_prefix_cache"])
def test_the_check_fails_without(server, model_dir, monkeypatch, removed):
    post, calls = VllmClient.post, []

    def only_the_first(self, route, *args):
        calls.append(route)
        return {"success": True} if route == removed and calls.count(route) > 1 else post(self, route, *args)

    monkeypatch.setattr(VllmClient, "post", only_the_first)
    with pytest.raises(AssertionError, match="are the weights stale"):
        passed(server[0], model_dir)()


def test_lora_sends_only_the_adapter_and_leaves_nothing_behind(run, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_transfer, "write_weights", None)
    shared = tmp_path / "shared"
    found = run(ReMax(temperature=0.7, top_p=0.9), use_peft=True, vllm_shared_dir=shared, **remote)
    assert max(row[MAX] for row in found.metrics) < 1e-3
    assert list(shared.iterdir()) == []
    assert len(VllmClient(remote["vllm_server_base_url"], 60).get("/v1/models")["data"]) == 1


def test_batches_sampled_ahead_are_one_step_stale(run, remote, caplog):
    found = run(GRPO(), max_staleness=1, eval_dataset=tiny.QUESTIONS[:2], eval_steps=2, **remote)
    assert [row[MAX] > 0.01 for row in found.metrics if MAX in row] == [False, True, True]
    assert "did not ask" not in caplog.text
    assert not list(found.output_dir.glob(".vllm*"))


def test_another_architecture_or_a_short_context_is_refused_at_the_start(run, remote, make_model_dir):
    with pytest.raises(UserError, match=r"serves another model.*num_hidden_layers is 2"):
        run(GRPO(), **remote | {"model": make_model_dir(num_hidden_layers=3)})
    with pytest.raises(UserError, match="takes 256 tokens"):
        run(GRPO(), **remote | {"model": make_model_dir(max_position_embeddings=512), "max_completion_length": 400})


def test_an_adapter_on_another_base_stops_the_run(run, remote, make_model_dir):
    with pytest.raises(RunError, match="another model"):
        run(GRPO(), use_peft=True, **remote | {"model": make_model_dir(seed=1)})


def reward_that(action):
    """It acts in the second step, after that has sampled."""
    calls = []

    def reward(completion_ids):
        calls.append(1)
        if len(calls) == 2 and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            action()
        return tiny.spread_reward(completion_ids)

    return [reward]


def test_a_server_that_another_run_has_taken_stops_this_one(run, remote, tmp_path):
    def take():
        VllmClient(remote["vllm_server_base_url"], 60).post("/update_weight_version", {"new_version": "theirs"})

    with pytest.raises(RunError, match="no longer holds this run's weights"):
        run(GRPO(), reward_funcs=reward_that(take), output_dir=tmp_path, **remote)
    assert (tmp_path / "checkpoint-2").exists()


def test_a_signal_does_not_wait_for_the_servers_replies(run, remote, monkeypatch, tmp_path):
    request = VllmServerRollout._request_completion
    run_has_ended, late_replies = threading.Event(), []

    def slow_in_the_second_step(self, vllm_input):
        output = request(self, vllm_input)
        if (tmp_path / "metrics.jsonl").exists() and next(in_second_step) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            late_replies.append(run_has_ended.wait(30))
        return output

    in_second_step = itertools.count()
    monkeypatch.setattr(VllmServerRollout, "_request_completion", slow_in_the_second_step)
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        run(GRPO(num_generations=2), output_dir=tmp_path, **remote)
    assert late_replies == []
    run_has_ended.set()
    assert (tmp_path / "checkpoint-1").exists()


def test_a_server_killed_mid_run_stops_all_ranks_with_a_checkpoint(two_ranks, server, model_dir, tmp_path):
    url, kill = server

    def ask_for_the_kill():
        (tmp_path / "kill").touch()
        while (tmp_path / "kill").exists():
            time.sleep(0.05)

    def killer():
        while not (tmp_path / "kill").exists():
            time.sleep(0.05)
        kill()
        (tmp_path / "kill").unlink()

    threading.Thread(target=killer, daemon=True).start()
    settings = {"vllm_server_base_url": url, "reward_funcs": reward_that(ask_for_the_kill), "prompts_per_step": 3}
    for error in two_ranks.outcomes(job(GRPO(num_generations=2), model_dir, tmp_path / "out", **settings)):
        assert isinstance(error, RunError)
        assert f"The vLLM server at {url} has gone" in str(error)
    assert (tmp_path / "out/checkpoint-2").exists()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs one GPU for the server and one for the trainer")
def test_weights_reach_the_server_by_nccl(serving, model_dir, caplog):
    caplog.set_level("INFO")
    flags = '--dtype float32 --gpu-memory-utilization 0.3 --weight-transfer-config {"backend":"nccl"}'
    with serving(model_dir, flags, CUDA_VISIBLE_DEVICES="1") as (url, _):
        assert passed(url, model_dir)() == 2
    assert "Weights go by NCCL" in caplog.text
