"""`--rollout sglang-server`: sampling on unmodified `sglang.launch_server` processes."""

from __future__ import annotations

import logging
from contextlib import closing
from typing import Any

from rollout.engines.servers.base_rollout import ServerRollout
from rollout.engines.servers.weight_transfers import AdapterTransfer, FolderTransfer, WeightTransfer
from rollout.engines.sglang.broadcast_transfer import SglangBroadcast
from rollout.engines.sglang.lora_adapters import check_adapter
from rollout.engines.sglang.sglang_server import SglangServer
from rollout.interface import Setup
from sharding import UserError

log = logging.getLogger("policy_zoo")


class SglangServerRollout(ServerRollout):
    """Samples on SGLang servers."""

    server_class = SglangServer

    @classmethod
    def check(cls, setup: Setup) -> None:
        super().check(setup)
        if setup.options.sglang_broadcast_weights:
            setup.sharder.ranks.on_first(lambda: cls._check_broadcast(setup))

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        layout = setup.sharder.policy.adapter_layout
        if layout and isinstance(self.transfer, AdapterTransfer):
            check_adapter(layout)
        self.ranks.on_first(self._warn_of_ignored_seeds)

    def full_transfer_class(self) -> type[WeightTransfer]:
        return SglangBroadcast if self.setup.options.sglang_broadcast_weights else FolderTransfer

    @classmethod
    def _info_by_url(cls, setup: Setup) -> dict[str, dict[str, Any]]:
        info_by_url = {}
        for url in cls._urls(setup):
            with closing(SglangServer(url, setup.options.vllm_request_timeout)) as server:
                info_by_url[url] = server.info
        return info_by_url

    @classmethod
    def _check_broadcast(cls, setup: Setup) -> None:
        device = setup.sharder.ranks.device.type
        for url, info in cls._info_by_url(setup).items():
            if info["dp_size"] > 1 or info["pp_size"] > 1:
                raise UserError(
                    f"The SGLang server at {url} runs with --dp-size or --pp-size, so it takes no broadcast. Start a "
                    "server for each replica, or drop --sglang_broadcast_weights."
                )
            if info["device"] != device:
                raise UserError(
                    f"The SGLang server at {url} runs on {info['device']} and the trainer on {device}, so no broadcast "
                    "joins them. Drop --sglang_broadcast_weights."
                )

    def _warn_of_ignored_seeds(self) -> None:
        info_by_url = self._info_by_url(self.setup)
        urls = [url for url, info in info_by_url.items() if not info["enable_deterministic_inference"]]
        if urls:
            log.warning(
                "SGLang at %s ignores seeds, so this run cannot be repeated, and a resumed run draws other samples. "
                "For seeds, start it with --enable-deterministic-inference.",
                ", ".join(urls),
            )
