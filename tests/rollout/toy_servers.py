"""Small HTTP servers in a dialect of their own, which fail as told. tests/with_vllm has real ones."""

import hashlib
import json
import random
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rollout.engines.servers.base_rollout import ServerRollout
from rollout.engines.servers.inference_server import InferenceServer, ServerSample, ServerTraits

ROLLOUT = "tests.rollout.toy_servers:ToyRollout"


class Refusal(Exception):
    """A hook raises it to answer with its status. With None, the connection is dropped."""


class Toy(ThreadingHTTPServer):
    """Its samples depend on the prompt, the seed and every byte of its weights.

    Attributes:
        before: A hook that gets each request's route and body.
        sampled: The body of each request that it has sampled for.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.before = lambda route, body: None
        self.sampled = []
        self.dtype = "float32"
        self.restart()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def restart(self):
        self.is_down = False
        self.version = "default"
        self.weights = "base"
        self.adapters = {None: ""}

    def answer(self, route, body):
        self.before(route, body)
        if self.is_down:
            raise Refusal(None)
        return getattr(self, f"_{route}")(**body)

    def _info(self):
        return {"version": self.version, "dtype": self.dtype}

    def _label(self, version):
        self.version = version

    def _load(self, folder):
        self.weights = _digest(folder) if folder else "base"

    def _load_adapter(self, folder, name):
        self.adapters[name] = _digest(folder)

    def _unload_adapter(self, name):
        self.adapters.pop(name, None)

    def _flush(self):
        return True

    def _sample(self, prompt, seed, length, adapter):
        if adapter not in self.adapters:
            raise Refusal(404)
        self.sampled.append({"prompt": prompt, "seed": seed})
        rng = random.Random(f"{self.weights} {self.adapters[adapter]} {prompt} {seed}")
        return rng.choices(range(30, 100), k=length)


def _digest(folder):
    [file] = Path(folder).glob("*.safetensors")
    return hashlib.sha256(file.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        try:
            status, answer = 200, self.server.answer(self.path[1:], body)
        except Refusal as refusal:
            status, answer = refusal.args[0], "refused"
        if status is None:
            return
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass


class ToyServer(InferenceServer):
    engine = "toy"
    probe_route = "/info"

    def check(self, setup):
        return ServerTraits(dtype=self.client.get("/info")["dtype"], untempered=False, takes_adapters=True)

    def sample(self, request):
        body = {"prompt": request.prompt_ids, "seed": request.seed, "length": request.max_tokens}
        ids = self.client.post("/sample", body | {"adapter": request.adapter})
        return ServerSample(request.completion(ids, [-1.0] * len(ids)))

    def weight_version(self):
        return self.client.get("/info")["version"]

    def set_weight_version(self, version):
        self.client.post("/label", {"version": version})

    def load_weights(self, folder, version):
        self.client.post("/load", {"folder": str(folder)})

    def load_base_weights(self, version):
        self.client.post("/load", {"folder": None})

    def load_adapter(self, folder, name):
        self.client.post("/load_adapter", {"folder": str(folder), "name": name})

    def unload_adapter(self, name):
        self.client.try_post("/unload_adapter", {"name": name})

    def flush_cache(self):
        return self.client.post("/flush")


class ToyRollout(ServerRollout):
    server_class = ToyServer
