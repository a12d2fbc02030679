"""The routes of an unmodified `sglang.launch_server`."""

from __future__ import annotations

import math
import secrets
import threading
from concurrent.futures import wait
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from rollout.engines.sample_requests import SampleRequest
from rollout.engines.servers.inference_server import InferenceServer, ServerSample, ServerTraits
from rollout.engines.servers.server_client import RequestRefused
from rollout.engines.sglang.generate_request import check_sglang_sampling, generate_body, is_greedy
from rollout.engines.sglang.lora_adapters import fold_rslora_into_alpha
from rollout.interface import Sampling, Setup
from sharding import RunError, UserError
from sharding.daemon_threads import in_background

_ABORT_SECONDS = 2  # to wait for the reply to an abort. The server finds a broken connection itself, within 4
# With `auto`, a server does not tell which dtype it has chosen. It gets float32, and rounds that itself.
_DTYPES = {"auto": "float32", "half": "float16", "float": "float32"}
_CONTEXT_FLAG = "--context-length to 6 more than that (with SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 if need be)"
_NAN_STOP = "NaN happened"  # what it has matched, if it has put an end token in place of an invalid one


class SglangServer(InferenceServer):
    """A connection to an SGLang server."""

    engine = "SGLang"
    probe_route = "/ready"  # /health samples a token, and takes a second
    adapter_flag = "--enable-lora, or with --dp-size"  # it loads no adapter into several replicas

    def __init__(self, url: str, timeout: float, connections: int = 1) -> None:
        super().__init__(url, timeout, connections)
        self._unanswered: set[str] = set()  # request ids
        self._info: dict[str, Any] = {}
        self._info_lock = threading.Lock()

    @property
    def info(self) -> dict[str, Any]:
        """The arguments that the server was started with, and its limits."""
        with self._info_lock:
            self._info = self._info or self._fetch_info()
            return self._info

    def check(self, setup: Setup) -> ServerTraits:
        info = self.info
        # It keeps a few tokens of its context and of its cache in reserve, and cuts a sample short to fit.
        cache_tokens = info["max_total_num_tokens"] - 2 * info["page_size"]
        if cache_tokens < info["max_req_input_len"]:
            self.check_model(setup, info["model_path"], cache_tokens, "--max-total-tokens or --mem-fraction-static")
        else:
            self.check_model(setup, info["model_path"], info["max_req_input_len"], _CONTEXT_FLAG)
        self._check_min_p(setup.sampling)
        if info.get("watermark_default_enabled") or info.get("watermark_enforce_all"):
            raise UserError(f"{self.client.title} watermarks its samples, which biases them. Start it without that.")
        return ServerTraits(
            dtype=_DTYPES.get(info["dtype"], info["dtype"]),
            untempered=False,
            takes_adapters=bool(info["enable_lora"]) and info["dp_size"] == 1,
        )

    @classmethod
    def check_sampling(cls, sampling: Sampling, traits: ServerTraits) -> None:
        check_sglang_sampling(sampling)

    def sample(self, request: SampleRequest) -> ServerSample:
        self._check_min_p(request.sampling)
        request = replace(request, untempered=is_greedy(request))
        stop_strings = []
        if request.stop_strings and not self.info["skip_tokenizer_init"]:
            stop_strings = list(request.stop_strings.strings)

        ids: list[int] = []
        logps: list[float] = []
        versions = set()
        completion = None
        # The server always stops at the end tokens of its own model and tokenizer, and may see a stop string where the
        # run's tokenizer sees none. Such a sample is continued.
        while completion is None:
            reply = self._generate(generate_body(request, ids, stop_strings))
            ending = reply["finish_reason"]
            for logp, token, _ in reply.get("output_token_logprobs", []):
                ids.append(token)
                logps.append(math.nan if logp is None else logp)  # JSON has no NaN
            versions |= {span["version"] for span in reply.get("weight_versions", [])} or {reply["weight_version"]}
            if ending.get("matched") == _NAN_STOP:
                logps[-1] = math.nan
            if not math.isfinite(sum(logps)):
                request = replace(request, max_tokens=len(ids))
            completion = request.completion(ids, logps)
            if ending["type"] == "abort" or (completion is None and ending["type"] != "stop"):
                raise RunError(
                    f"SGLang ended a sample after {len(ids)} of {request.max_tokens} tokens, with {ending}. "
                    "See its log, and start it without SGLANG_MAX_NEW_TOKENS_LIMIT."
                )
        return ServerSample(completion, " and ".join(sorted(versions)))

    def abort(self) -> None:
        bodies = [{"rid": request_id} for request_id in list(self._unanswered)]  # it takes no prefix of ids
        wait([in_background(self.client.try_post, "/abort_request", body, _ABORT_SECONDS) for body in bodies])

    def weight_version(self) -> str:
        return self.client.get("/model_info")["weight_version"]

    def set_weight_version(self, version: str) -> None:
        self.client.post("/update_weight_version", {"new_version": version, "abort_all_requests": False})

    def load_weights(self, folder: Path, version: str) -> None:
        self._reload(str(folder), "auto")

    def load_base_weights(self, version: str) -> None:
        self._reload(self.info["model_path"], self.info["load_format"])

    def load_adapter(self, folder: Path, name: str) -> None:
        fold_rslora_into_alpha(folder / "adapter_config.json")
        self.client.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.client.try_post("/unload_lora_adapter", {"lora_name": name})

    def flush_cache(self) -> bool:
        try:
            self.client.post("/flush_cache")
        except RequestRefused as error:
            if error.status != HTTPStatus.BAD_REQUEST:
                raise
            return False
        return True

    def _generate(self, body: dict[str, Any]) -> dict[str, Any]:
        """The reply's `meta_info`, which has the sampled tokens with their log-probs."""
        request_id = secrets.token_hex(16)
        self._unanswered.add(request_id)
        try:
            reply = self.client.post("/generate", body | {"rid": request_id})
        except RequestRefused as error:
            if "Duplicate request ID" not in str(error):
                raise
            return self._generate(body)  # it was sent again after a broken connection, and the first is still running
        self._unanswered.remove(request_id)
        return reply["meta_info"]

    def _reload(self, path: str, load_format: str) -> None:
        # The cache is flushed afterwards, with retries. Here a failed flush would fail the update.
        body = {"model_path": path, "load_format": load_format, "flush_cache": False}
        self.client.post("/update_weights_from_disk", body)

    def _check_min_p(self, sampling: Sampling) -> None:
        if sampling.min_p > 0 and self.info["enable_deterministic_inference"]:
            raise UserError(
                f"{self.client.title} runs with --enable-deterministic-inference, under which min-p would crash it. "
                "Drop that flag, or --min_p."
            )

    def _fetch_info(self) -> dict[str, Any]:
        try:
            info = self.client.get("/server_info")
        except RequestRefused as error:
            if error.status == HTTPStatus.UNAUTHORIZED:
                raise UserError(f"{self.client.title} needs a key. Set SGLANG_API_KEY to its --api-key.") from error
            info = None
        if not isinstance(info, dict) or "max_req_input_len" not in info:
            raise UserError(
                f"The server at {self.url} is not SGLang's own. Give the address of each `sglang.launch_server`, and "
                "not of a router. For a vLLM server, give --rollout vllm-server."
            )
        return info
