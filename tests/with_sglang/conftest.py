"""These tests share one real SGLang server: make test-sglang"""

from contextlib import closing, contextmanager

import pytest
from transformers import AutoModelForCausalLM

from rollout import RolloutOptions, make_rollout
from rollout.engines.sglang.sglang_server import SglangServer
from sharding import Ranks, SharderOptions, make_sharder
from tests.with_sglang.serving import API_KEY, serving


@pytest.fixture(scope="session")
def model_dir(saved_model):
    """On a CPU, SGLang pads the MLP to a multiple of 32, and an adapter then does not fit it."""
    return saved_model(intermediate_size=64)


@pytest.fixture
def load_model(model_dir):
    return lambda: AutoModelForCausalLM.from_pretrained(model_dir)


@pytest.fixture
def run(run, load_model):
    return lambda algorithm, **overrides: run(algorithm, **{"model": load_model()} | overrides)


@pytest.fixture(scope="session", autouse=True)
def url(model_dir, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, serving(model_dir, tmp_path_factory.mktemp("sglang")) as url:
        patch.setenv("SGLANG_API_KEY", API_KEY)
        yield url


@pytest.fixture
def server(url):
    with closing(SglangServer(url, timeout=60)) as server:
        yield server


@pytest.fixture
def on_sglang(url):
    return {"rollout": "sglang-server", "vllm_server_base_url": url, "vllm_server_timeout": 5}


@pytest.fixture
def open_rollout(model_dir, tokenizer, tmp_path):
    """A context that gives a RolloutManager for the served model."""

    @contextmanager
    def open_rollout(longest=200, stop_strings=(), **flags):
        arguments = {"options": RolloutOptions(**flags), "output_dir": tmp_path, "stop_strings": stop_strings}
        with Ranks(use_cpu=True) as ranks, closing(make_sharder(SharderOptions(), ranks)) as sharder:
            sharder.load_policy(str(model_dir))
            with make_rollout(sharder, tokenizer, longest, **arguments) as rollout:
                yield rollout

    return open_rollout


@pytest.fixture
def replies(monkeypatch):
    """The `meta_info` of each reply to /generate."""
    replies = []
    generate = SglangServer._generate

    def recording(self, body):
        reply = generate(self, body)
        replies.append(reply)
        return reply

    monkeypatch.setattr(SglangServer, "_generate", recording)
    return replies
