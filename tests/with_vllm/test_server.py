"""Stock `vllm serve` processes. The tests share two, of which most use the first."""

import itertools
import os
import re
import signal
import threading
from dataclasses import replace

import pytest
import torch
import urllib3

from algos import GRPO, ReMax, RunError
from rollout import Sampling
from rollout.conformance import check
from rollout.engines.sample_requests import SampleRequest
from rollout.engines.servers import weight_transfers
from rollout.engines.servers.server_client import ServerClient, ServerLost
from rollout.engines.vllm.vllm_server import VllmServer
from rollout.options import RolloutOptions
from rollout.scripted_turns import ScriptedTurns
from sharding import UserError
from sharding.daemon_threads import in_background
from sharding.options import Lora, SharderOptions
from tests import plain, tiny
from tests.ranks import free_port
from tests.recipes import launch, tiny_size
from tests.sharding.layouts import deepspeed_json
from tests.with_vllm.conftest import NEARLY_A_BLOCK, ON_CPU, wait_until

MAX = "sampling/sampling_logp_difference/max"


@pytest.fixture
def remote(server, model_dir):
    return {"model": model_dir, "vllm_server_base_url": server.url, "learning_rate": 0.05, "max_steps": 3}


def passed(url, model, sharding="auto", filters=False, **sharder_options):
    options = RolloutOptions(vllm_server_base_url=url), sharding, SharderOptions(**sharder_options), filters
    return lambda: len(list(check("vllm-server", str(model), *options)))


def test_the_example_launch_script_trains(model_dir, tmp_path):
    variables = {"MODEL": str(model_dir), "PORT": str(free_port()), "SERVE_FLAGS": ON_CPU}
    assert launch("vllm_server.sh", tiny_size(model_dir, tmp_path), **variables).wait(600) == 0
    assert "After (step 2)" in (tmp_path / "run/report.html").read_text()
    assert plain.read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 2


def test_two_servers_conform_in_one_process(servers, urls, model_dir):
    assert passed(urls, model_dir, filters=True)() == 3
    assert all(server.answered for server in servers)


def test_the_server_ends_samples_at_stop_strings(server, assert_stops_as_torch_does):
    assert_stops_as_torch_does(vllm_server_base_url=server.url)


def test_an_update_on_episodes_is_a_plain_replay_of_the_log(urls, assert_episodes_replay):
    assert_episodes_replay(vllm_server_base_url=urls, max_sequences_in_flight=5)


def test_turns_start_while_another_runs_and_find_their_history_in_the_prefix_cache(urls, serve_turns, monkeypatch):
    post = ServerClient.post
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

    monkeypatch.setattr(ServerClient, "post", holding_the_second_episode)
    queue = ScriptedTurns([NEARLY_A_BLOCK, replace(NEARLY_A_BLOCK, prompt_ids=[7])], delays=[0])
    serve_turns(queue, vllm_server_base_url=urls)
    assert cached_tokens == [0, 0, 128]


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", ["fsdp2", "zero3"])
def test_two_servers_conform_on_sharded_ranks(two_ranks, urls, model_dir, tmp_path, sharding, lora):
    json = deepspeed_json(tmp_path, 3) if sharding == "zero3" else None
    assert two_ranks(passed(urls, model_dir, sharding, lora=lora, deepspeed=json)) == [2, 2]


@pytest.mark.parametrize("removed", ["/collective_rpc", "/reset_prefix_cache"])
def test_the_check_fails_without(server, model_dir, monkeypatch, removed):
    post, calls = ServerClient.post, []

    def only_the_first(self, route, *args):
        calls.append(route)
        return {"success": True} if route == removed and calls.count(route) > 1 else post(self, route, *args)

    monkeypatch.setattr(ServerClient, "post", only_the_first)
    with pytest.raises(AssertionError, match="are the weights stale"):
        passed(server.url, model_dir)()


def test_lora_sends_only_the_adapter_and_leaves_nothing_behind(run, server, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_transfers, "write_weights", None)
    shared = tmp_path / "shared"
    found = run(ReMax(temperature=0.7, top_p=0.9), use_peft=True, vllm_shared_dir=shared, **remote)
    assert max(row[MAX] for row in found.metrics) < 1e-3
    assert list(shared.iterdir()) == []
    assert len(server.client.get("/v1/models")["data"]) == 1


def test_batches_sampled_ahead_are_one_step_stale(run, remote):
    found = run(GRPO(), max_staleness=1, eval_dataset=tiny.QUESTIONS[:2], eval_steps=2, **remote)
    assert [row[MAX] > 0.01 for row in found.metrics if MAX in row] == [False, True, True]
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
        if len(calls) == 2:
            action()
        return tiny.spread_reward(completion_ids)

    return [reward]


def test_a_server_that_another_run_has_taken_stops_this_one(run, server, remote, tmp_path):
    def take():
        server.client.post("/update_weight_version", {"new_version": "theirs"})

    with pytest.raises(RunError, match="no longer holds this run's weights"):
        run(GRPO(), reward_funcs=reward_that(take), output_dir=tmp_path, **remote)
    assert (tmp_path / "checkpoint-2").exists()


def test_a_signal_does_not_wait_for_the_servers_replies(run, remote, monkeypatch, tmp_path):
    request = VllmServer.sample
    run_has_ended, late_replies = threading.Event(), []

    def slow_in_the_second_step(self, given):
        output = request(self, given)
        if (tmp_path / "metrics.jsonl").exists() and next(in_second_step) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            late_replies.append(run_has_ended.wait(30))
        return output

    in_second_step = itertools.count()
    monkeypatch.setattr(VllmServer, "sample", slow_in_the_second_step)
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        run(GRPO(num_generations=2), output_dir=tmp_path, **remote)
    assert late_replies == []
    run_has_ended.set()
    assert (tmp_path / "checkpoint-1").exists()


def test_a_request_whose_connection_is_closed_leaves_the_server(server):
    def metric(name):
        metrics = urllib3.request("GET", f"{server.url}/metrics").data.decode()
        return float(re.search(rf"^vllm:{name}{{.*}} (.+)", metrics, re.MULTILINE)[1])

    tokens_before = metric("generation_tokens_total")
    connection = VllmServer(server.url, 60, connections=8)
    request = SampleRequest(prompt_ids=[5], seed=1, max_tokens=250, sampling=Sampling(), end_tokens=())
    replies = [in_background(connection.sample, request) for _ in range(8)]
    wait_until(lambda: metric("generation_tokens_total") > tokens_before)
    connection.close()
    assert all(isinstance(reply.exception(60), ServerLost) for reply in replies)
    wait_until(lambda: VllmServer(server.url, 60).flush_cache())  # which it refuses while it has requests
    assert metric("generation_tokens_total") - tokens_before < 8 * 250


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs one GPU for the server and one for the trainer")
def test_weights_reach_the_server_by_nccl(serving, model_dir, caplog):
    caplog.set_level("INFO")
    flags = '--dtype float32 --gpu-memory-utilization 0.3 --weight-transfer-config {"backend":"nccl"}'
    with serving(model_dir, flags, CUDA_VISIBLE_DEVICES="1") as [server]:
        assert passed(server.url, model_dir)() == 2
    assert "Weights go by NCCL" in caplog.text
