"""The HTTP client's limits, on a local server that misbehaves as told. tests/with_vllm has the real one."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from algos import GRPO
from rollout.engines.servers.server_client import ServerClient
from sharding import RunError, UserError


@pytest.fixture
def served(monkeypatch):
    """The URL of a server that gives these answers in turn, and the list of those that are left."""
    monkeypatch.setattr("rollout.engines.servers.server_client.RETRY_DELAYS", (0, 0))
    answers, released = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.pop(0)
            if answer == "hang":
                released.wait()
            elif answer != "drop":
                self.send_response(answer)
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(b'{"said": "this"}')

    def serve(*given):
        answers.extend(given)
        return f"http://127.0.0.1:{server.server_port}", answers

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield serve
        released.set()
        server.shutdown()


def test_a_passing_fault_is_retried(served):
    url, _ = served(503, "drop", 200)
    assert ServerClient("vLLM", f"{url}/v1/", 60).get("/") == {"said": "this"}


@pytest.mark.parametrize(
    ("answers", "message"),
    [([503, "drop", 502], "tried 3 time"), ([400], "refused / with status 400.*said"), (["hang"], "has not answered")],
)
def test_retries_are_bounded_and_a_refusal_or_a_time_out_is_final(served, answers, message):
    url, left = served(*answers, 200)
    with pytest.raises(RunError, match=message):
        ServerClient("vLLM", url, 0.5 if "hang" in answers else 60).get("/")
    assert left == [200]


@pytest.mark.parametrize(
    ("answers", "message"), [([200, 404], "VLLM_SERVER_DEV_MODE=1"), ([503] * 99, "No vLLM server answers")]
)
def test_a_server_that_cannot_serve_is_named_before_anything_is_written(run, served, tmp_path, answers, message):
    with pytest.raises(UserError, match=message):
        run(GRPO(), vllm_server_base_url=served(*answers)[0], vllm_server_timeout=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout": "vllm-server"}, "needs --vllm_server_base_url"),
        ({"vllm_server_base_url": "127.0.0.1:8000"}, "no HTTP address"),
        ({"rollout": "torch", "vllm_server_base_url": "http://127.0.0.1:1"}, "uses no server"),
        ({"rollout": "vllm"}, r"pip install '\.\[vllm\]'"),
        ({"vllm_server_base_url": ["http://127.0.0.1:1", "http://127.0.0.1:1/v1"]}, "has http://127.0.0.1:1 twice"),
        ({"vllm_server_base_url": ["http://127.0.0.1:1", 8000]}, "must be text"),
        ({"max_staleness": 1, "vllm_importance_sampling_correction": False}, "Switch that on"),
    ],
)
def test_settings_that_cannot_work_are_refused(run, monkeypatch, settings, message):
    monkeypatch.setattr("rollout.engines.vllm.colocated_rollout.find_spec", lambda _: None)
    with pytest.raises(UserError, match=message):
        run(GRPO(), **settings)
