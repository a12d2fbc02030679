"""`--rollout vllm-server`: sampling on unmodified `vllm serve` processes."""

from __future__ import annotations

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rollout.engines.sample_requests import SampleRequest
from rollout.engines.servers.base_rollout import ServerRollout
from rollout.engines.servers.inference_server import InferenceServer, ServerSample, ServerTraits
from rollout.engines.servers.server_client import RequestRefused
from rollout.engines.servers.weight_transfers import FolderTransfer, WeightTransfer
from rollout.engines.vllm.nccl_transfer import NcclTransfer
from rollout.engines.vllm.sampling_params import (
    PROCESSED_LOGPROBS,
    RAW_LOGPROBS,
    best_logprobs_mode,
    check_sampling,
    completion_of,
    sampling_parameters,
)
from rollout.interface import Sampling, Setup
from sharding import UserError

log = logging.getLogger("policy_zoo")

_MAX_STOP_STRINGS = 4  # that a stock server takes. Samples are cut at any others afterwards


class VllmServer(InferenceServer):
    """A `vllm serve` in development mode. It aborts a request when the request's connection breaks."""

    engine = "vLLM"
    probe_route = "/weight_info"  # unlike /health, the engine itself has to answer it

    def check(self, setup: Setup) -> ServerTraits:
        config = self._fetch_config()
        model_config = config["model_config"]
        check_sampling(setup.sampling, model_config["logprobs_mode"])
        self.check_model(setup, model_config["model"], model_config["max_model_len"], "--max-model-len")
        if self.client.get("/is_paused")["is_paused"]:
            raise UserError(f"{self.client.title} was left paused, in an update. Restart it.")
        return ServerTraits(
            dtype=model_config["dtype"].removeprefix("torch."),
            untempered=model_config["logprobs_mode"] == RAW_LOGPROBS,
            takes_adapters=bool(config["lora_config"]),
            takes_nccl=(config["weight_transfer_config"] or {}).get("backend") == "nccl",
        )

    @classmethod
    def check_sampling(cls, sampling: Sampling, traits: ServerTraits) -> None:
        check_sampling(sampling, RAW_LOGPROBS if traits.untempered else PROCESSED_LOGPROBS)

    def sample(self, request: SampleRequest) -> ServerSample:
        body = {
            "model": request.adapter,  # None is the served model
            "prompt": request.prompt_ids,
            **sampling_parameters(request),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        stop_strings = request.stop_strings
        stop = {"stop": stop_strings.strings[:_MAX_STOP_STRINGS], "skip_special_tokens": False} if stop_strings else {}
        [choice] = self.client.post("/v1/completions", body | stop)["choices"]
        stopped_at_text = isinstance(choice.get("stop_reason"), str)
        if stop_strings and stopped_at_text and stop_strings.length(choice["token_ids"]) is None:
            # The server's tokenizer reads these tokens differently from the run's, which is the one that counts.
            [choice] = self.client.post("/v1/completions", body)["choices"]
        return ServerSample(completion_of(request, (choice["token_ids"], choice["logprobs"]["token_logprobs"])))

    def weight_version(self) -> str:
        return self.client.get("/weight_info")["weight_version"]

    def set_weight_version(self, version: str) -> None:
        self.client.post("/update_weight_version", {"new_version": version})

    def load_weights(self, folder: Path, version: str) -> None:
        self._reload(str(folder))

    def load_base_weights(self, version: str) -> None:
        self._reload(self._fetch_config()["model_config"]["model"])

    def load_adapter(self, folder: Path, name: str) -> None:
        self.client.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> None:
        self.client.try_post("/v1/unload_lora_adapter", {"lora_name": name})

    def flush_cache(self) -> bool:
        return self.client.post("/reset_prefix_cache")["success"]

    def _reload(self, path: str) -> None:
        self.client.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})

    def _fetch_config(self) -> dict[str, Any]:
        """The server's VllmConfig, as JSON."""
        try:
            return self.client.get("/server_info?config_format=json")["vllm_config"]
        except (RequestRefused, TypeError, KeyError) as error:
            raise UserError(
                f"The server at {self.url} has none of vLLM's routes for new weights. Start `vllm serve` with "
                "VLLM_SERVER_DEV_MODE=1. For an SGLang server, give --rollout sglang-server."
            ) from error


class VllmServerRollout(ServerRollout):
    """Samples on vLLM servers."""

    server_class = VllmServer

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        best_mode = best_logprobs_mode(setup.sampling)
        if setup.sampling.temperature != 1 and self.traits.untempered and best_mode != RAW_LOGPROBS:
            log.info(
                "Log-probs are compared at temperature 1. With --logprobs-mode %s it would be the run's.", best_mode
            )

    def full_transfer_class(self) -> type[WeightTransfer]:
        if self.traits.takes_nccl:
            if self.ranks.device.type == "cuda" and find_spec("vllm"):
                return NcclTransfer
            log.warning("The server offers NCCL, but for that the trainer needs a GPU and vLLM.")
        return FolderTransfer
