"""A Rollout that samples on any number of unmodified inference servers, over HTTP."""

from __future__ import annotations

import logging
import resource
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import ClassVar

from rollout.engines.sample_requests import SampleBatch, SampleRequest, in_order_of_requests
from rollout.engines.servers.inference_server import InferenceServer, ServerTraits
from rollout.engines.servers.request_router import RequestRouter
from rollout.engines.servers.server_pool import ServerPool, check_alike
from rollout.engines.servers.weight_transfers import AdapterTransfer, FolderTransfer, WeightTransfer
from rollout.groups import Completion
from rollout.interface import OnGroup, Request, Rollout, Sampling, Setup
from rollout.turns import POLL_SECONDS, SHORT_POLL_SECONDS, Turn, TurnQueue, context_of, turns_among
from sharding import RunError, UserError
from sharding.state.weight_stream import streams_tied

log = logging.getLogger("policy_zoo")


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


class ServerRollout(Rollout):
    """Samples on the servers of `--vllm_server_base_url`. A subclass sets `server_class`.

    Each rank sends its own requests, one for each completion or turn. Rank 0 sends the weights.

    Attributes:
        server_class: The servers' dialect.
        traits: What the servers have in common.
        transfer: How the policy's weights reach them.
        pool: It keeps those weights on them.
    """

    remote = True
    every_rank_samples = True
    server_class: ClassVar[type[InferenceServer]]

    @classmethod
    def check(cls, setup: Setup) -> None:
        setup.sharder.ranks.on_first(lambda: cls._check_servers(setup))

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.ranks = setup.sharder.ranks
        self.traits = self.ranks.on_first(lambda: self._check_servers(setup))
        self.transfer = self._choose_transfer()(setup, self.traits)
        self._closed = threading.Event()

        urls = self._urls(setup)
        self._slots = max(1, _reserve_connections(setup.options.max_sequences_in_flight * len(urls)) // len(urls))
        self._connect = partial(self.server_class, timeout=setup.options.vllm_request_timeout, connections=self._slots)
        self.pool = ServerPool(urls, self._connect, setup, self.traits, self.transfer)
        servers = f"{self.server_class.engine} server{'s' if len(urls) > 1 else ''}"
        log.info("Rollout: the %s at %s. Weights go %s.", servers, ", ".join(urls), self.transfer.description)

    def sync(self) -> None:
        self.pool.sync()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return in_order_of_requests(self._sample_groups, requests, sampling)

    def generate_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        self._sample_groups(requests, sampling, on_group)

    def generate_turns(self, turns: TurnQueue, sampling: Sampling) -> None:
        open_turns: dict[int, Turn] = {}  # by episode
        template = self._request_template(sampling)
        with closing(self._new_router()) as router:
            while not turns.is_done and not self._is_stopping():
                for turn in turns_among(turns.take(0 if open_turns else POLL_SECONDS)):
                    open_turns[turn.episode] = turn
                    prompt_ids = context_of(turn, turns)
                    request = replace(template, prompt_ids=prompt_ids, seed=turn.seed, max_tokens=turn.max_tokens)
                    router.add(turn.episode, turn.request, request)
                for episode, completion in router.poll(SHORT_POLL_SECONDS if open_turns else 0).items():
                    turns.submit(open_turns.pop(episode), completion)

    def close(self) -> None:
        self._closed.set()
        self.pool.close()

    def full_transfer_class(self) -> type[WeightTransfer]:
        """How all of the weights go to the servers, unless an adapter can go in their place."""
        return FolderTransfer

    @classmethod
    def _urls(cls, setup: Setup) -> list[str]:
        """The servers' addresses, each in one spelling."""
        if not setup.options.server_urls:
            name = f"{cls.server_class.engine.lower()}-server"
            raise UserError(f"--rollout {name} needs --vllm_server_base_url, such as http://127.0.0.1:8000.")
        urls = [cls.server_class(url, timeout=1).url for url in setup.options.server_urls]
        for url in urls:
            if urls.count(url) > 1:
                raise UserError(f"--vllm_server_base_url has {url} twice. Give each server once.")
        return urls

    @classmethod
    def _check_servers(cls, setup: Setup) -> ServerTraits:
        """Wait for all servers and check them. Returns what they have in common."""
        found: list[ServerTraits] = []
        for url in cls._urls(setup):
            with closing(cls.server_class(url, setup.options.vllm_request_timeout)) as server:
                server.client.wait(setup.options.vllm_server_timeout, server.probe_route)
                found.append(server.check(setup))
                check_alike(server, found[-1], found[0])
        cls.server_class.check_sampling(setup.sampling, found[0])
        return replace(
            found[0],
            takes_adapters=all(traits.takes_adapters for traits in found),
            takes_nccl=all(traits.takes_nccl for traits in found),
        )

    def _choose_transfer(self) -> type[WeightTransfer]:
        sharder = self.setup.sharder
        # An adapter that is trained on a 4-bit base does not fit the server's unquantized one.
        # A frozen one has no layout, so it cannot be saved by itself.
        # Servers refuse DoRA and modules_to_save, and ignore alpha_pattern, so those go merged too.
        layout = sharder.policy.adapter_layout
        if layout and layout.is_plain and not sharder.options.load_in_4bit:
            if self.traits.takes_adapters:
                return AdapterTransfer
            log.warning(
                "A server runs without %s, so the full model is sent, with the adapter merged.",
                self.server_class.adapter_flag,
            )
        if getattr(self.setup.config, "tie_word_embeddings", False) and not streams_tied(sharder.policy.lm):
            raise UserError(
                "The server's head is tied to its embeddings, so it cannot take an adapter that is merged into one of "
                "them. Drop them from --lora_target_modules and --lora_modules_to_save, or use --rollout vllm."
            )
        return self.full_transfer_class()

    def _sample_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        batch = SampleBatch(requests, self._request_template(sampling), on_group)
        with closing(self._new_router()) as router:
            for key, sample in enumerate(batch.samples):
                router.add(key, batch.group_of[key], sample)
            while router.is_busy and not self._is_stopping():
                for key, completion in router.poll(POLL_SECONDS).items():
                    batch.submit(key, completion)

    def _request_template(self, sampling: Sampling) -> SampleRequest:
        self.server_class.check_sampling(sampling, self.traits)
        return SampleRequest.template(self.setup, sampling, self.traits.untempered, self.transfer.adapter)

    def _new_router(self) -> RequestRouter:
        return RequestRouter(self.pool.roster, self._connect, self._slots, self.ranks.rank)

    def _is_stopping(self) -> bool:
        """Whether a signal ends this call. One in the background goes on, as a checkpoint needs its batch whole."""
        if self._closed.is_set():
            raise RunError("The Rollout was closed while it was sampling.")
        return bool(self.ranks.signals.received) and threading.current_thread() is threading.main_thread()
