"""These tests run real vLLM: make test-vllm"""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from algos import GRPO
from rollout import Request, RolloutOptions, Sampling, make_rollout
from rollout.engines.vllm.http_client import VllmClient
from rollout.engines.vllm.sampling_params import VllmBatch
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


@pytest.fixture(scope="session")
def serving(tmp_path_factory):
    """A context that gives a stock server's URL, and a function that kills it."""

    @contextmanager
    def serving(model, flags=ON_CPU, **variables):
        port, log = free_port(), tmp_path_factory.mktemp("server") / "log"
        command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
        variables = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} | variables
        variables.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)  # which an engine in this process has set
        with log.open("w") as file:
            process = subprocess.Popen(
                [*command, *flags.split()], env=variables, stdout=file, stderr=file, start_new_session=True
            )

        def kill():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        try:
            VllmClient(f"http://127.0.0.1:{port}", 60).wait(400)
            yield f"http://127.0.0.1:{port}", kill
        finally:
            kill()
            print(log.read_text()[-3000:])

    return serving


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
                rollout.generate_episodes([1], lambda _, serve: [serve(queue)], Sampling())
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
    from_vllm = []
    convert = VllmBatch._completion
    monkeypatch.setattr(VllmBatch, "_completion", lambda *given: from_vllm.append(given[2]) or convert(*given))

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
        assert from_vllm[:-1] == [ids for ids, _ in expected[:-1]]

    return check
