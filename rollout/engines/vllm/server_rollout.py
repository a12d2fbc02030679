"""`--rollout vllm-server`: sampling on an unmodified `vllm serve`, over HTTP."""

from __future__ import annotations

import logging
import resource
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from transformers import AutoConfig

from rollout.engines.vllm.http_client import RequestRefused, VllmClient
from rollout.engines.vllm.sampling_params import VllmBatch, VllmInput, VllmOutput, best_logprobs_mode, check_sampling
from rollout.engines.vllm.turn_feed import TurnFeed
from rollout.engines.vllm.weight_transfer import AdapterTransfer, FolderTransfer, NcclTransfer, WeightTransfer
from rollout.groups import Completion
from rollout.interface import Request, Rollout, Sampling, Setup
from rollout.turns import POLL_SECONDS, SHORT_POLL_SECONDS, TurnQueue
from sharding import RunError, UserError
from sharding.state.weight_stream import streams_tied

log = logging.getLogger("policy_zoo")

_POLL_SECONDS = 0.1  # between checks for a signal, while the server samples
_MAX_STOP_STRINGS = 4  # that a stock server takes. Samples are cut at any others afterwards

# The server stores a version string for its weights. Ours is one of these prefixes and a random suffix. The prefix
# tells a later run whether the server still has the weights that it started with, which a LoRA adapter needs as a base.
_CHANGED_WEIGHTS = "policy-zoo changed "
_ORIGINAL_WEIGHTS = "policy-zoo original "
# The fields of the config in which the served model has to equal the policy.
_ARCHITECTURE_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)


def _make_client(setup: Setup, connections: int = 1) -> VllmClient:
    if not setup.options.vllm_server_base_url:
        raise UserError("--rollout vllm-server needs --vllm_server_base_url, such as http://127.0.0.1:8000.")
    return VllmClient(setup.options.vllm_server_base_url, setup.options.vllm_request_timeout, connections)


def _reserve_connections(wanted: int) -> int:
    """Raise the limit on open files for `wanted` connections if possible, and return how many can be opened.

    Connections get at most half of the limit.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)  # a negative one means unlimited
    needed = 2 * wanted
    if 0 <= soft_limit < needed:
        soft_limit = needed if hard_limit < 0 else min(needed, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    return wanted if soft_limit < 0 else min(wanted, soft_limit // 2)


def _fetch_server_config(client: VllmClient) -> dict[str, Any]:
    """The server's VllmConfig, as JSON."""
    try:
        return client.get("/server_info?config_format=json")["vllm_config"]
    except (RequestRefused, TypeError, KeyError) as error:
        raise UserError(
            f"The server at {client.url} has none of vLLM's routes for new weights. Start `vllm serve` with "
            "VLLM_SERVER_DEV_MODE=1."
        ) from error


def _check_served_model(model_config: dict[str, Any], setup: Setup) -> None:
    """Raise UserError unless the server's log-prob mode, context length and architecture suit the run."""
    check_sampling(setup.sampling, model_config["logprobs_mode"])
    if model_config["max_model_len"] < setup.longest:
        raise UserError(
            f"The vLLM server takes {model_config['max_model_len']} tokens, and this run has up to {setup.longest}. "
            "Raise its --max-model-len, or lower --max_completion_length."
        )
    try:
        served = AutoConfig.from_pretrained(model_config["model"], local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError):
        return  # its files are on another machine, so a wrong model shows only in the first sync or in its log-probs
    for field in _ARCHITECTURE_FIELDS:
        found = getattr(served.get_text_config(), field, None)
        expected = getattr(setup.config.get_text_config(), field, None)
        if found != expected:
            raise UserError(
                f"The vLLM server serves another model, {model_config['model']}: its {field} is {found}, and the "
                f"policy's is {expected}. Start it on the policy's model."
            )


class VllmServerRollout(Rollout):
    """Samples on a vLLM server. Only rank 0 talks to it, with one HTTP request for each completion or turn.

    Attributes:
        model_config: The server's ModelConfig, as JSON.
        transfer: How the policy's weights reach the server.
        weight_version: The version string that this run last gave the server's weights. If the server reports another,
            it has been restarted or another run uses it.
    """

    remote = True

    @classmethod
    def check(cls, setup: Setup) -> None:
        def check_server() -> None:
            with closing(_make_client(setup)) as client:
                client.wait(setup.options.vllm_server_timeout)
                _check_served_model(_fetch_server_config(client)["model_config"], setup)
                if client.get("/is_paused")["is_paused"]:
                    raise UserError(f"The vLLM server at {client.url} was left paused, in an update. Restart it.")

        setup.sharder.ranks.on_first(check_server)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.ranks = setup.sharder.ranks
        self.weight_version = ""
        self.connections = _reserve_connections(setup.options.max_sequences_in_flight * self.ranks.size)
        self.client = _make_client(setup, self.connections)
        self.threads = ThreadPoolExecutor(self.connections)

        server_config = self.ranks.on_first(lambda: _fetch_server_config(self.client))
        self.model_config = server_config["model_config"]
        transfer_class = self._choose_transfer(server_config)
        self.transfer = transfer_class(setup, self.client, self.model_config)
        log.info("Rollout: the vLLM server at %s. Weights go %s.", self.client.url, self.transfer.description)

        best_mode = best_logprobs_mode(setup.sampling)
        if setup.sampling.temperature != 1 and self.model_config["logprobs_mode"] != best_mode:
            log.info(
                "Log-probs are compared at temperature 1. With --logprobs-mode %s it would be the run's.", best_mode
            )

    def sync(self) -> None:
        self.ranks.on_first(self._before_transfer)
        self.transfer.send()
        self.ranks.on_first(self._after_transfer)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        batch = VllmBatch(
            requests, sampling, self.setup.end_tokens, self.model_config["logprobs_mode"], self.setup.stop_strings
        )
        futures = [self.threads.submit(self._request_completion, vllm_input) for vllm_input in batch.inputs()]
        outputs: list[VllmOutput] = []
        try:
            while len(outputs) < len(futures):
                if self._is_stopping():
                    return []
                future = futures[len(outputs)]
                if wait([future], _POLL_SECONDS).done:
                    outputs.append(future.result())
        finally:
            for future in futures:
                future.cancel()
        results = batch.completions(outputs)
        self._require_own_weights()
        return results

    def generate_turns(self, turns: TurnQueue, sampling: Sampling) -> None:
        feed = TurnFeed(turns, sampling, self.setup, self.model_config["logprobs_mode"], self.connections)
        episodes: dict[Future[VllmOutput], int] = {}  # by the reply that each is waiting for
        while not turns.is_done:
            if self._is_stopping():
                return
            for episode, vllm_input in feed.take(POLL_SECONDS).items():
                episodes[self.threads.submit(self._request_completion, vllm_input)] = episode
            for future in wait(episodes, SHORT_POLL_SECONDS, FIRST_COMPLETED).done:
                feed.submit(episodes.pop(future), future.result())
        self._require_own_weights()

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        if self.ranks.rank == 0:
            self.transfer.close()
        self.client.close()

    def _is_stopping(self) -> bool:
        is_prefetch = threading.current_thread() is not threading.main_thread()  # a checkpoint needs that batch whole
        return bool(self.ranks.signals.received) and not is_prefetch

    def _choose_transfer(self, server_config: dict[str, Any]) -> type[WeightTransfer]:
        sharder = self.setup.sharder
        # An adapter that is trained on a 4-bit base does not fit the server's unquantized one.
        # A frozen one has no layout, so it cannot be saved by itself.
        # vLLM refuses DoRA and modules_to_save, and ignores alpha_pattern, so those go merged too.
        layout = sharder.policy.adapter_layout
        if layout and layout.is_plain and not sharder.options.load_in_4bit:
            if server_config["lora_config"]:
                return AdapterTransfer
            log.warning("The server runs without --enable-lora, so it gets the full model with the adapter merged.")
        if getattr(self.setup.config, "tie_word_embeddings", False) and not streams_tied(sharder.policy.lm):
            raise UserError(
                "The server's head is tied to its embeddings, so it cannot take an adapter that is merged into one of "
                "them. Drop them from --lora_target_modules and --lora_modules_to_save, or use --rollout vllm."
            )
        transfer_config = server_config["weight_transfer_config"] or {}
        if transfer_config.get("backend") == "nccl":
            if self.ranks.device.type == "cuda" and find_spec("vllm"):
                return NcclTransfer
            log.warning("The server offers NCCL, but for that the trainer needs a GPU and vLLM.")
        return FolderTransfer

    def _before_transfer(self) -> None:
        if self.weight_version:
            self._require_own_weights()
        if not isinstance(self.transfer, AdapterTransfer):
            self._set_weight_version(_CHANGED_WEIGHTS)
        elif self._fetch_weight_version().startswith(_CHANGED_WEIGHTS):
            original_model = self.model_config["model"]
            log.info("An earlier run has changed the server's weights, so it reloads %s.", original_model)
            reload = {"method": "reload_weights", "kwargs": {"weights_path": original_model}}
            self.client.post("/collective_rpc", reload)

    def _after_transfer(self) -> None:
        if not self.client.post("/reset_prefix_cache")["success"]:
            raise RunError("The vLLM server cannot clear its prefix cache, as it has other clients. Stop them.")
        if isinstance(self.transfer, AdapterTransfer):
            self._set_weight_version(_ORIGINAL_WEIGHTS)

    def _fetch_weight_version(self) -> str:
        return self.client.get("/weight_info")["weight_version"]

    def _set_weight_version(self, prefix: str) -> None:
        self.weight_version = prefix + secrets.token_hex(8)
        self.client.post("/update_weight_version", {"new_version": self.weight_version})

    def _require_own_weights(self) -> None:
        if self._fetch_weight_version() != self.weight_version:
            raise RunError(
                f"The vLLM server at {self.client.url} no longer holds this run's weights: it was restarted, or "
                "another run uses it. Give each run a server of its own."
            )

    def _request_completion(self, vllm_input: VllmInput) -> VllmOutput:
        prompt_ids, parameters = vllm_input
        body = {
            "model": self.transfer.model_name,
            "prompt": prompt_ids,
            **parameters,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        stop_strings = self.setup.stop_strings
        stop = {"stop": stop_strings.strings[:_MAX_STOP_STRINGS], "skip_special_tokens": False} if stop_strings else {}
        [choice] = self.client.post("/v1/completions", body | stop)["choices"]
        stopped_at_text = isinstance(choice.get("stop_reason"), str)
        if stop_strings and stopped_at_text and stop_strings.length(choice["token_ids"]) is None:
            # The server's tokenizer reads these tokens differently from the run's, which is the one that counts.
            [choice] = self.client.post("/v1/completions", body)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]
