"""The ways in which weights reach a vLLM server. Every rank calls `send`, and the first alone talks to the server."""

from __future__ import annotations

import secrets
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.base import Setup
from rollout.vllm.client import Client, Refused
from sharding import RunError
from sharding.errors import first_line
from sharding.models.saving import buckets, write_weights

BUCKET_BYTES = 256 << 20
_SHARED = "It has to serve the policy's architecture, and to see --vllm_shared_dir under the same path."


class Transfer(ABC):
    description: ClassVar[str]

    def __init__(self, setup: Setup, client: Client, served: dict[str, Any]) -> None:
        self.setup, self.client, self.ranks = setup, client, setup.sharder.ranks
        names = served["served_model_name"]
        self.model: str = names if isinstance(names, str) else names[0]  # what to ask the server for
        self.dtype = getattr(torch, served["dtype"].removeprefix("torch."))

    @abstractmethod
    def send(self) -> None: ...

    def close(self) -> None:
        """In the first rank."""
        return

    def _tidy(self, route: str, body: dict[str, Any] | None = None) -> None:
        """A request that may fail: there was nothing to undo, or the server has gone, which others will show."""
        with suppress(RunError), closing(Client(self.client.url, timeout=30)) as client:
            client.post(route, body, repeatable=False)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.setup.sharder.stream_as(self.dtype)

    def _new_folder(self) -> Path:
        parent = Path(self.setup.options.vllm_shared_dir or self.setup.output_dir).expanduser().resolve()
        return parent / f".vllm-{secrets.token_hex(8)}"

    def _load(self, route: str, body: dict[str, Any]) -> None:
        try:
            self.client.post(route, body)
        except Refused as error:
            raise RunError(f"{error} {_SHARED}") from error


class Folder(Transfer):
    description = "through a shared folder"

    def send(self) -> None:
        self.ranks.read_on_first(self._weights(), self._send)

    def _send(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        folder = self._new_folder()
        try:
            write_weights(weights, folder)
            self._load("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class Adapter(Transfer):
    description = "as a LoRA adapter, through a shared folder"
    _loaded: Path | None = None  # it stays, as the server may read it again

    def send(self) -> None:
        folder = self._new_folder()
        self.setup.sharder.save(folder, "float32")
        self.ranks.on_first(lambda: self._swap(folder))

    def _swap(self, folder: Path) -> None:
        self.close()
        self._loaded, self.model = folder, f"policy-zoo{folder.name}"
        self._load("/v1/load_lora_adapter", {"lora_name": self.model, "lora_path": str(folder)})

    def close(self) -> None:
        if self._loaded:
            self._tidy("/v1/unload_lora_adapter", {"lora_name": self.model})
            shutil.rmtree(self._loaded, ignore_errors=True)
            self._loaded = None


class Nccl(Transfer):
    """vLLM's unpacked protocol: a request names a bucket's tensors, and they are broadcast while it is open."""

    description = "by NCCL"
    _group: Any = None

    def send(self) -> None:
        self.ranks.read_on_first(self._weights(), self._send)

    def _send(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self._group = self._group or self._connect()
        self.client.post("/pause")
        try:
            self.client.post("/start_weight_update", repeatable=False)
            self._broadcast(weights)
            self.client.post("/finish_weight_update", repeatable=False)
        except BaseException:
            # Broadcasts that nobody receives would block the GPU, and with it the checkpoint. This aborts them.
            self._group.destroy()
            self._group = None
            for route in ("/finish_weight_update", "/shutdown_weight_transfer_engine", "/resume"):
                self._tidy(route)
            raise
        self.client.post("/resume")

    def _broadcast(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for bucket in buckets(weights, BUCKET_BYTES):
            values = [value.to(self.ranks.device).contiguous() for value in bucket.values()]
            kinds = [str(value.dtype).removeprefix("torch.") for value in values]
            info = {"names": list(bucket), "dtype_names": kinds, "shapes": [list(value.shape) for value in values]}
            receiving = self._post_aside("/update_weights", {"update_info": info})
            for value in values:
                self._group.broadcast(value, src=0, stream=torch.cuda.current_stream())
            receiving.result()
            torch.cuda.current_stream().synchronize()

    def _connect(self) -> Any:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        address = self.client.address
        port = address.port or {"http": 80, "https": 443}[str(address.scheme)]
        with socket.create_connection((str(address.host).strip("[]"), port), timeout=10) as connection:
            own_host, family = connection.getsockname()[0], connection.family  # by which the server reaches us
        group_port = self.setup.options.vllm_group_port
        size = self.client.get("/get_world_size")["world_size"] + 1
        meeting = {"master_address": own_host, "master_port": group_port, "world_size": size}
        info = meeting | {"rank_offset": 1, "packed": False}
        joining = None
        try:
            socket.create_server((own_host, group_port), family=family).close()  # before the server is told to come
            joining = self._post_aside("/init_weight_transfer_engine", {"init_info": info})
            group = trainer_init(meeting)
        except (OSError, RuntimeError) as error:
            cause = joining.exception() if joining and joining.done() else None
            raise RunError(
                f"Cannot meet the vLLM server at {own_host}, port {group_port}: {first_line(cause or error)}\n"
                "Give a free --vllm_group_port that the server can reach, and keep the two on different GPUs."
            ) from error
        joining.result()
        return group

    def _post_aside(self, route: str, body: dict[str, Any]) -> Future[Any]:
        thread = ThreadPoolExecutor(1)
        request = thread.submit(self.client.post, route, body, repeatable=False)
        thread.shutdown(wait=False)
        return request

    def close(self) -> None:
        if self._group:
            with suppress(RunError):
                leaving = self._post_aside("/shutdown_weight_transfer_engine", {})
                self._group.destroy()
                leaving.result()
