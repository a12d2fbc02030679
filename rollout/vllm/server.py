"""A stock `vllm serve`."""

from __future__ import annotations

import logging
import resource
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from transformers import AutoConfig

from rollout.base import Request, Rollout, Sampling, Setup
from rollout.groups import Completion
from rollout.vllm.client import Client, Refused
from rollout.vllm.requests import Batch, best_mode, check_sampling
from rollout.vllm.transfer import Adapter, Folder, Nccl, Transfer
from sharding import RunError, UserError
from sharding.models.stream import streams_tied

log = logging.getLogger("policy_zoo")

# The server keeps a label for its weights. Ours says whether they are still those that it started with.
_CHANGED, _ORIGINAL = "policy-zoo changed ", "policy-zoo original "
_SHAPE = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _connect(setup: Setup, connections: int = 1) -> Client:
    if not setup.options.vllm_server_base_url:
        raise UserError("--rollout vllm-server needs --vllm_server_base_url, such as http://127.0.0.1:8000.")
    return Client(setup.options.vllm_server_base_url, setup.options.vllm_request_timeout, connections)


def _sockets(wanted: int) -> int:
    """As many as the limit on open files leaves room for, once it is raised as far as needed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2 * wanted:
        soft = 2 * wanted if hard < 0 else min(2 * wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return wanted if soft < 0 else min(wanted, soft // 2)


def _describe(client: Client) -> dict[str, Any]:
    try:
        return client.get("/server_info?config_format=json")["vllm_config"]
    except (Refused, TypeError, KeyError) as error:
        raise UserError(
            f"The server at {client.url} has none of vLLM's routes for new weights. Start `vllm serve` with "
            "VLLM_SERVER_DEV_MODE=1."
        ) from error


def _check_model(served: dict[str, Any], setup: Setup) -> None:
    check_sampling(setup.sampling, served["logprobs_mode"])
    if served["max_model_len"] < setup.longest:
        raise UserError(
            f"The vLLM server takes {served['max_model_len']} tokens, and this run has up to {setup.longest}. "
            "Raise its --max-model-len, or lower --max_completion_length."
        )
    try:
        theirs = AutoConfig.from_pretrained(served["model"], local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        return  # its files are on another machine, so only the first sync or the first step's gap can tell
    for key in _SHAPE:
        found, expected = (getattr(config.get_text_config(), key, None) for config in (theirs, setup.config))
        if found != expected:
            raise UserError(
                f"The vLLM server serves another model, {served['model']}: its {key} is {found}, and the policy's "
                f"is {expected}. Start it on the policy's model."
            )


class Server(Rollout):
    remote = True

    @classmethod
    def check(cls, setup: Setup) -> None:
        def ask() -> None:
            with closing(_connect(setup)) as client:
                client.wait(setup.options.vllm_server_timeout)
                _check_model(_describe(client)["model_config"], setup)
                if client.get("/is_paused")["is_paused"]:
                    raise UserError(f"The vLLM server at {client.url} was left paused, in an update. Restart it.")

        setup.sharder.ranks.on_first(ask)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.ranks, self.label = setup.sharder.ranks, ""
        in_flight = _sockets(setup.options.max_sequences_in_flight * self.ranks.size)
        self.client, self.threads = _connect(setup, in_flight), ThreadPoolExecutor(in_flight)
        server = self.ranks.on_first(lambda: _describe(self.client))
        self.served = server["model_config"]
        self.transfer = self._choose_transfer(server)(setup, self.client, self.served)
        log.info("Rollout: the vLLM server at %s. Weights go %s.", self.client.url, self.transfer.description)
        if setup.sampling.temperature != 1 and self.served["logprobs_mode"] != (mode := best_mode(setup.sampling)):
            log.info("Log-probs are compared at temperature 1. With --logprobs-mode %s it would be the run's.", mode)

    def _choose_transfer(self, server: dict[str, Any]) -> type[Transfer]:
        sharder = self.setup.sharder
        if sharder.policy.has_adapter and not sharder.options.load_in_4bit:  # or its base would not be ours
            if server["lora_config"]:
                return Adapter
            log.warning("The server runs without --enable-lora, so it gets the whole model with the adapter merged.")
        if getattr(self.setup.config, "tie_word_embeddings", False) and not streams_tied(sharder.policy.lm):
            raise UserError(
                "The server's head is tied to its embeddings, so it cannot take an adapter that is merged into one of "
                "them. Drop them from --lora_target_modules, or use --rollout vllm."
            )
        if (server["weight_transfer_config"] or {}).get("backend") == "nccl":
            if self.ranks.device.type == "cuda" and find_spec("vllm"):
                return Nccl
            log.warning("The server offers NCCL, but for that the trainer needs a GPU and vLLM.")
        return Folder

    def sync(self) -> None:
        self.ranks.on_first(self._begin)
        self.transfer.send()
        self.ranks.on_first(self._finish)

    def _begin(self) -> None:
        if self.label:
            self._require_own_weights()
        if not isinstance(self.transfer, Adapter):
            self._set_label(_CHANGED)
        elif self._label().startswith(_CHANGED):
            log.info("An earlier run has changed the server's weights, so it reloads %s.", self.served["model"])
            reload = {"method": "reload_weights", "kwargs": {"weights_path": self.served["model"]}}
            self.client.post("/collective_rpc", reload)

    def _finish(self) -> None:
        if not self.client.post("/reset_prefix_cache")["success"]:
            raise RunError("The vLLM server cannot clear its prefix cache, as it has other clients. Stop them.")
        if isinstance(self.transfer, Adapter):
            self._set_label(_ORIGINAL)

    def _label(self) -> str:
        return self.client.get("/weight_info")["weight_version"]

    def _set_label(self, kind: str) -> None:
        self.label = kind + secrets.token_hex(8)
        self.client.post("/update_weight_version", {"new_version": self.label})

    def _require_own_weights(self) -> None:
        if self._label() != self.label:
            raise RunError(
                f"The vLLM server at {self.client.url} no longer holds this run's weights: it was restarted, or "
                "another run uses it. Give each run a server of its own."
            )

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        batch = Batch(requests, sampling, self.setup.end_tokens, self.served["logprobs_mode"])
        results = batch.results(self.threads.map(self._complete, batch.jobs))
        self._require_own_weights()
        return results

    def _complete(self, job: tuple[list[int], dict[str, Any]]) -> tuple[list[int], list[float]]:
        prompt, parameters = job
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        body = {"model": self.transfer.model, "prompt": prompt} | parameters | as_ids
        [choice] = self.client.post("/v1/completions", body)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        if self.ranks.rank == 0:
            self.transfer.close()
        self.client.close()
