"""What SGLang samples, what it is not asked to, and how its requests end."""

import math
import os
import signal
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from algos import GRPO, RunError
from rollout import Request, Sampling, conformance
from rollout.engines.sample_requests import SampleRequest
from rollout.engines.servers.server_client import ServerClient
from rollout.engines.sglang.sglang_server import SglangServer
from rollout.options import RolloutOptions
from sharding import UserError
from sharding.daemon_threads import in_background
from tests import plain, tiny

LONG = SampleRequest(prompt_ids=[5, 6], seed=1, max_tokens=200, sampling=Sampling(), end_tokens=())


def test_sglang_conforms_but_for_seeds(url, model_dir, monkeypatch, capsys):
    command = f"conformance sglang-server --model {model_dir} --vllm_server_base_url {url} --skip_seeds"
    monkeypatch.setattr("sys.argv", command.split())
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    conformance.main()
    updates, seeds, settings = capsys.readouterr().out.splitlines()
    assert "through 3 updates" in updates
    assert seeds == "Passed: groups, episodes, but not seeds, which were left out"
    assert settings.startswith("Passed: sampling settings, stop strings; but not")
    assert settings.count("which it refuses: SGLang's repetition penalty") == settings.count("but not") == 2


def test_ignored_seeds_get_one_warning_and_fail_the_full_check(url, model_dir, caplog):
    with pytest.raises(AssertionError, match="on no seed"):
        list(conformance.check("sglang-server", str(model_dir), RolloutOptions(vllm_server_base_url=url)))
    assert caplog.text.count("ignores seeds, so this run cannot be repeated") == 1


def test_the_seed_reaches_the_server(server):
    with pytest.raises(RunError, match="sampling_seed must be in"):
        server.sample(replace(LONG, seed=2**63, max_tokens=1))
    assert len(server.sample(replace(LONG, seed=2**63 - 1, max_tokens=1)).completion.ids) == 1


@pytest.mark.parametrize(
    "sampling", [Sampling(temperature=0.5, top_k=1), Sampling(temperature=1e-7), Sampling(top_k=400, min_p=0.1)]
)
def test_log_probs_are_those_of_the_temperature_that_a_sample_names(open_rollout, on_sglang, load_model, sampling):
    with open_rollout(**on_sglang) as rollout:
        [samples] = rollout.generate([Request([5, 6, 7], [1, 2, None], 8)], sampling)
    for sample in samples:
        assert sample.untempered or sampling.temperature == 1
        expected = plain.logps(load_model(), [5, 6, 7], sample.ids)
        assert sample.sampling_logps == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_servers_own_end_tokens_end_no_sample_up_to_the_longest_context(
    open_rollout, on_sglang, replies, monkeypatch
):
    monkeypatch.setattr("rollout.manager.end_tokens", lambda *_: frozenset())
    requests = [Request(list(range(length)), [None], 256 - length) for length in (210, 220, 230, 255)]
    samples = []
    for flags in (on_sglang, {"rollout": "torch"}):
        with open_rollout(256, **flags) as rollout:
            samples.append([(sample.ids, sample.finished) for [sample] in rollout.generate(requests, Sampling())])
    assert samples[0] == samples[1]
    assert any(reply["finish_reason"].get("matched") in tiny.END_TOKENS for reply in replies)


def test_a_sample_that_the_server_cuts_short_is_an_error(server):
    request = replace(LONG, prompt_ids=[8] * 254, seed=None, max_tokens=7)
    with pytest.raises(RunError, match="ended a sample after 6 of 7 tokens"):
        server.sample(request)


def test_the_server_ends_samples_at_stop_strings(open_rollout, on_sglang, replies, tokenizer):
    requests = [Request(tokenizer.encode(row["prompt"]), [None], 30) for row in tiny.QUESTIONS]

    def samples(stop_strings, **flags):
        with open_rollout(stop_strings=stop_strings, **flags) as rollout:
            return [(sample.ids, sample.finished) for [sample] in rollout.generate(requests, Sampling())]

    strings = ["e", "s", "t", "7", *(f"more than it takes {number}" for number in range(32))]
    expected = samples(strings, rollout="torch")
    assert expected != samples([], rollout="torch")
    assert samples(strings, **on_sglang) == expected
    assert sum(reply["completion_tokens"] for reply in replies) == sum(len(ids) for ids, _ in expected)


def test_a_sample_ends_at_a_log_prob_that_is_not_finite(server, monkeypatch):
    generate = SglangServer._generate

    def with_a_null(self, body):
        reply = generate(self, body)
        reply["output_token_logprobs"][0][0] = None  # which is how it writes NaN
        return reply

    monkeypatch.setattr(SglangServer, "_generate", with_a_null)
    completion = server.sample(LONG).completion
    assert [math.isnan(logp) for logp in completion.sampling_logps] == [True]
    assert not completion.finished


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (GRPO(repetition_penalty=1.1), "leaves out the prompt's tokens"),
        (GRPO(top_p=0.9, top_k=20), "top-p of the whole distribution"),
        (GRPO(top_p=0.9, min_p=0.1), "top-p of the whole distribution"),
    ],
)
def test_settings_that_sglang_applies_differently_are_refused(run, on_sglang, algorithm, message):
    with pytest.raises(UserError, match=message):
        run(algorithm, **on_sglang)


def test_another_architecture_a_short_context_or_a_wrong_key_is_refused(
    run, open_rollout, on_sglang, saved_model, monkeypatch
):
    with pytest.raises(UserError, match=r"serves another model.*num_hidden_layers is 2"):
        run(GRPO(), model=saved_model(intermediate_size=64, num_hidden_layers=3), **on_sglang)
    with pytest.raises(UserError, match=r"takes 256 tokens.*--context-length"), open_rollout(257, **on_sglang):
        pass
    with pytest.raises(UserError, match="give --rollout sglang-server"):
        run(GRPO(), **on_sglang | {"rollout": "auto"})
    monkeypatch.setenv("SGLANG_API_KEY", "another")
    with pytest.raises(UserError, match="Set SGLANG_API_KEY"):
        run(GRPO(), **on_sglang)


@contextmanager
def slowed_down(server):
    server.client.post("/slow_down", {"forward_sleep_time": 0.3})
    try:
        yield
    finally:
        server.client.post("/slow_down", {"forward_sleep_time": None})


def wait_until_busy(server):
    for _ in range(1000):
        if not server.flush_cache():
            return
        time.sleep(0.02)
    raise TimeoutError("No request has started.")


def test_an_abort_ends_only_the_requests_of_its_own_connection(server, url):
    with closing(SglangServer(url, timeout=60)) as other:
        with slowed_down(server):
            aborted = in_background(server.sample, LONG)
            kept = in_background(other.sample, replace(LONG, max_tokens=30))
            wait_until_busy(server)
            while not aborted.done():  # an abort misses a request that is just being continued
                server.abort()
                time.sleep(0.1)
        with pytest.raises(RunError, match="'abort'"):
            aborted.result()
        assert len(kept.result(60).completion.ids) == 30


def test_a_signal_aborts_the_runs_requests(run, on_sglang, server, monkeypatch, tmp_path):
    posts = []
    try_post = ServerClient.try_post
    monkeypatch.setattr(ServerClient, "try_post", lambda *given: posts.append(given[1]) or try_post(*given))
    monkeypatch.setattr("rollout.manager.end_tokens", lambda *_: frozenset())

    def stop_once_busy():
        wait_until_busy(server)
        os.kill(os.getpid(), signal.SIGTERM)

    with slowed_down(server), pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        in_background(stop_once_busy)
        run(GRPO(num_generations=2), max_completion_length=200, **on_sglang)
    assert "/abort_request" in posts
    server.client.post("/flush_cache?timeout=30")  # which is refused while any request is left


def test_a_request_whose_id_is_still_running_is_sent_under_a_new_one(server, monkeypatch):
    request_ids = iter(["twice", "twice"])
    monkeypatch.setattr("secrets.token_hex", lambda size: next(request_ids, None) or os.urandom(size).hex())
    never_ends = {"ignore_eos": True, "max_new_tokens": 50, "stop": None}
    with slowed_down(server):
        first = in_background(server._generate, {"input_ids": [5], "sampling_params": never_ends})
        wait_until_busy(server)
        assert len(server.sample(replace(LONG, max_tokens=1)).completion.ids) == 1
    assert first.result(60)["id"] == "twice"
