"""What a run says when the Hub is down. The Hub is a small server on 127.0.0.1."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny

COMMIT = "0" * 40
TOKEN = "hf_secret"
WITH_THE_TOKEN = []  # the paths of those requests


class Hub(BaseHTTPRequestHandler):
    """A repository's name says what happens to it.

    `down/500` answers every request so, and `down/silent` hangs up. `half/500-FILE` fails only for files whose names
    start with FILE, and serves the others from the server's `folder`. `late/503` can be made, and takes no upload.
    """

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        request = f"{self.path} {body}"
        failure = re.search(r"\b(\d{3}|silent)(?:-(\w+))?\b", request)
        file_name = self.path.partition("/resolve/")[2].partition("/")[2]
        if self.headers.get("Authorization") == f"Bearer {TOKEN}":
            WITH_THE_TOKEN.append(self.path)
        if "/branch/" in self.path:
            self.send(200)
        elif self.path == "/api/repos/create" and "late" in body:
            self.send(200, json.dumps({"url": f"{self.server.endpoint}/late/503"}).encode())
        elif failure and failure[1] == "silent":
            self.close_connection = True
        elif failure and file_name.startswith(failure[2] or ""):
            self.send(int(failure[1]))
        elif self.path == "/api/validate-yaml":
            self.send(200)
        elif (self.server.folder / file_name).is_file():
            self.send(200, (self.server.folder / file_name).read_bytes())
        else:
            self.send(404, error_code="EntryNotFound")

    do_GET = do_HEAD = do_POST = answer

    def send(self, status, content=b"{}", error_code=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error_code)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


OUTAGES = {
    "model": ({"model": "down/500"}, "answered 500"),
    "rate limit": ({"model": "down/429"}, "answered 429"),
    "no answer": ({"model": "down/silent"}, "did not answer"),
    "weights alone": ({"model": "half/503-model"}, "answered 503"),
    "tokenizer": ({"tokenizer": "down/502"}, "answered 502"),
    "tokenizer alone": ({"model": "half/500-tokenizer"}, "answered 500"),
    "adapter's base": ({"model": "adapter"}, "answered 504"),
    "reference": ({"ref_model": "down/500"}, "answered 500"),
    "reward model": ({"reward_funcs": ["down/429"]}, "answered 429"),
    "data set": ({"dataset": "down/500"}, "answered 500"),
    "data set's rate limit": ({"eval_dataset": "down/429"}, "answered 429"),
    "data set, no answer": ({"dataset": "down/silent"}, "did not answer"),
    "new repository": ({"push_to_hub": True, "hub_model_id": "down/500"}, "answered 500"),
    "push": ({"push_to_hub": True, "hub_model_id": "late/503"}, "answered 503"),
}
OTHERS = {
    "no login": {"model": "down/401"},
    "no login for data": {"dataset": "down/401"},
    "no login for a push": {"push_to_hub": True, "hub_model_id": "down/401"},
    "token": {"push_to_hub": True, "hub_model_id": "late/503", "hub_token": TOKEN, "hub_revision": "trial"},
    "optional file": {"model": "half/500-chat_template"},
    "up": {"model": "all/well"},
}


@pytest.fixture(scope="module")
def endings(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), LoraConfig(task_type="CAUSAL_LM"))
    adapter.peft_config["default"].base_model_name_or_path = "down/504"
    adapter.save_pretrained(folder / "adapter", save_embedding_layers=False)
    common = {"model": str(model_dir), "dataset": tiny.PAIRS, "max_steps": 1, "use_cpu": True, "write_report": False}
    cases = {name: settings for name, (settings, _) in OUTAGES.items()} | OTHERS

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = model_dir
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": server.endpoint, "HF_HOME": str(folder / "cache"), "HF_HUB_DISABLE_XET": "1"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "1", "NO_PROXY": "127.0.0.1"}
        environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
        client = subprocess.run(
            [sys.executable, "-m", "tests.hub_client"],
            input=json.dumps({name: common | settings for name, settings in cases.items()}),
            capture_output=True,
            text=True,
            cwd=folder,
            env=environment,
        )
        server.shutdown()
    assert client.returncode == 0, client.stderr[-3000:]
    assert TOKEN not in client.stdout + client.stderr
    assert not any(TOKEN.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return json.loads(client.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", OUTAGES)
def test_an_outage_is_named(endings, name):
    _, symptom = OUTAGES[name]
    assert re.match(rf"RunError: Cannot .*the Hub at http://127.0.0.1:\d+ {symptom}.* outage", endings[name])
    assert not re.search("log in|login|check the name|check --", endings[name], re.IGNORECASE)


def test_a_failed_push_says_where_the_model_is(endings):
    assert "hf upload" in endings["push"]


def test_a_push_goes_to_its_branch_with_its_token(endings):
    assert "answered 503" in endings["token"]
    expected = {"/api/repos/create", "/api/models/late/503/branch/trial", "/api/models/late/503/preupload/trial"}
    assert expected <= set(WITH_THE_TOKEN)


@pytest.mark.parametrize("name", ["no login", "no login for data", "no login for a push"])
def test_a_refusal_is_no_outage(endings, name):
    assert endings[name].startswith("UserError")
    assert "outage" not in endings[name]


def test_a_file_that_an_outage_has_left_out_is_named(endings):
    assert re.search("(?s)Finished.*outage: it answered 500 for chat_template.jinja", endings["optional file"])
    assert endings["up"].startswith("Finished")
    assert "outage" not in endings["up"]
