"""These tests run real vLLM: make test-vllm"""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from algos import GRPO
from rollout import Request, RolloutOptions, Sampling, make_rollout
from rollout.engines.sample_requests import SampleRequest
from rollout.engines.servers.server_client import ServerClient
from rollout.scripted_turns import EPISODE_TOKENS
from sharding import Ranks, SharderOptions, make_sharder
from tests import plain, tiny
from tests.agents.replay import EPISODE_SETTINGS, FlakyChatter, grpo_loss
from tests.ranks import free_port

ON_CPU = "--dtype float32 --enforce-eager --no-enable-chunked-prefill --kv-cache-memory-bytes 64M"
# One episode, which fills the first block of vLLM's prefix cache, 128 tokens on a CPU, only in its second turn.
NEARLY_A_BLOCK = Request(list(range(100, 219)), [1], EPISODE_TOKENS)


@pytest.fixture(scope="session")
def make_model_dir(saved_model):
    """The test build has no head size below 32."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 32}
    return lambda kind="llama", **overrides: saved_model(kind, **sizes | {"initializer_range": 0.15} | overrides)


@pytest.fixture(scope="session")
def model_dir(make_model_dir):
    return make_model_dir()


class StockServer:
    """A `vllm serve` on loopback, which can be killed and started again at the same address."""

    def __init__(self, model, flags, variables, log):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.client = ServerClient("vLLM", self.url, 60)
        self.log = log
        vllm = Path(sys.executable).with_name("vllm")
        self._command = [vllm, "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags.split()]
        self._variables = (
            os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} | variables
        )
        self._variables.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)  # which an engine in this process has set

    def start(self):
        with self.log.open("a") as file:
            self._process = subprocess.Popen(
                self._command, env=self._variables, stdout=file, stderr=file, start_new_session=True
            )

    def kill(self):
        if not self.is_killed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    @property
    def is_killed(self):
        return self._process.returncode is not None

    @property
    def answered(self):
        """How many completions it has given."""
        return self.log.read_text().count('"POST /v1/completions HTTP/1.1" 200')


@pytest.fixture(scope="session")
def serving(tmp_path_factory):
    """A context that gives `count` running servers."""

    @contextmanager
    def serving(model, flags=ON_CPU, count=1, **variables):
        servers = [
            StockServer(model, flags, variables, tmp_path_factory.mktemp("server") / "log") for _ in range(count)
        ]
        for server in servers:
            server.start()
        try:
            for server in servers:
                server.client.wait(400)
            yield servers
        finally:
            for server in servers:
                server.kill()
                print(server.log.read_text()[-3000:])

    return serving


@pytest.fixture(scope="session")
def shared_servers(serving, model_dir):
    """With sampling defaults of their own, which must have no effect."""
    defaults = '--override-generation-config {"top_k":1,"min_p":0.9,"repetition_penalty":3.0}'
    with serving(model_dir, f"{ON_CPU} --enable-lora --enable-prompt-tokens-details {defaults}", count=2) as servers:
        yield servers


@pytest.fixture
def servers(shared_servers):
    """Two running servers. One that an earlier test has killed is started again."""
    for server in shared_servers:
        if server.is_killed:
            server.start()
    for server in shared_servers:
        server.client.wait(400)
    return shared_servers


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def urls(servers):
    return [server.url for server in servers]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def assert_episodes_replay(run, model_dir):
    """A run with an environment makes the update that plain torch makes of its logged ids and masks."""

    def check(**flags):
        settings = {"environment": FlakyChatter, "reward_funcs": [], "prompts_per_step": 4, **EPISODE_SETTINGS}
        found = run(GRPO(), model=AutoModelForCausalLM.from_pretrained(model_dir), **settings | flags)
        assert len({line["episode"]["turns"] for line in found.samples}) > 2
        assert found.metrics[0]["sampling/sampling_logp_difference/max"] < 1e-3
        model = AutoModelForCausalLM.from_pretrained(model_dir)
        gradient = plain.gradient(model, grpo_loss(model, found.samples, EPISODE_SETTINGS["num_generations"]))
        assert plain.relative_error(plain.weights(model) - found.weights, gradient) < 1e-3

    return check


@pytest.fixture
def serve_turns(model_dir, tmp_path, monkeypatch):
    """Sample the turns of a queue, with the Rollout that the flags give. Only their length ends them."""
    monkeypatch.setattr("rollout.manager.end_tokens", lambda *_: frozenset())

    def serve_turns(queue, **flags):
        tokenizer = AutoTokenizer.from_pretrained(model_dir)
        with Ranks(use_cpu=True) as ranks, closing(make_sharder(SharderOptions(), ranks)) as sharder:
            sharder.load_policy(str(model_dir))
            with make_rollout(sharder, tokenizer, 200, options=RolloutOptions(**flags), output_dir=tmp_path) as rollout:
                rollout.run(lambda: rollout.sample_turns(queue, Sampling()))
        assert queue.is_done

    return serve_turns


@pytest.fixture
def assert_stops_as_torch_does(model_dir, monkeypatch, tmp_path):
    """Greedy samples have the built-in Rollout's tokens under stop strings, and vLLM itself has stopped there."""
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    prompts = [tokenizer.encode(row["prompt"]) for row in tiny.QUESTIONS]
    # After a broken character, the server finds stop strings in the prompt too, and has to be asked again.
    prompts.append(tokenizer.encode("yes, é")[:-1])
    requests = [Request(prompt, [None], 30) for prompt in prompts]
    from_vllm = {}
    convert = SampleRequest.completion

    def noting_ids(request, ids, logps):
        from_vllm[tuple(request.prompt_ids)] = ids
        return convert(request, ids, logps)

    monkeypatch.setattr(SampleRequest, "completion", noting_ids)

    def samples(stop_strings, **flags):
        with Ranks(use_cpu=True) as ranks, closing(make_sharder(SharderOptions(), ranks)) as sharder:
            sharder.load_policy(str(model_dir))
            options = {"options": RolloutOptions(**flags), "output_dir": tmp_path, "stop_strings": stop_strings}
            with make_rollout(sharder, tokenizer, 64, **options) as rollout:
                return [(sample.ids, sample.finished) for [sample] in rollout.generate(requests, Sampling())]

    def check(**flags):
        strings = ["e", "s", "t", "7"]
        expected = samples(strings, rollout="torch")
        assert expected != samples([], rollout="torch")
        assert samples(strings, **flags) == expected
        assert [from_vllm[tuple(prompt)] for prompt in prompts[:-1]] == [ids for ids, _ in expected[:-1]]

    return check
