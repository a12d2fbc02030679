"""The ways in which the policy's weights reach a vLLM server: through a folder, as a LoRA adapter, or by NCCL."""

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

from rollout.engines.vllm.http_client import RequestRefused, VllmClient
from rollout.interface import Setup
from sharding import RunError, first_line
from sharding.state.save_pretrained import buckets, write_weights

BUCKET_BYTES = 256 << 20  # of weights in one NCCL update request
_LOAD_ADVICE = "It has to serve the policy's architecture, and to see --vllm_shared_dir under the same path."


class WeightTransfer(ABC):
    """One way to send the policy's weights to a vLLM server.

    Args:
        setup: The Rollout's.
        client: The connection to the server.
        model_config: The server's ModelConfig, as JSON.

    Attributes:
        description: How the weights travel, for the log.
        model_name: The `model` that a completion request has to name in order to get these weights.
        dtype: The dtype of the server's weights.
    """

    description: ClassVar[str]

    def __init__(self, setup: Setup, client: VllmClient, model_config: dict[str, Any]) -> None:
        self.setup = setup
        self.client = client
        self.ranks = setup.sharder.ranks
        names = model_config["served_model_name"]
        self.model_name: str = names if isinstance(names, str) else names[0]
        self.dtype = getattr(torch, model_config["dtype"].removeprefix("torch."))

    @abstractmethod
    def send(self) -> None:
        """Send the policy's current weights. Every rank calls it to gather them, and rank 0 talks to the server."""

    def close(self) -> None:
        """Remove what the transfer has left on the server and on disk. Only rank 0 calls it."""
        return

    def _unsharded_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.setup.sharder.stream_as(self.dtype)

    def _new_folder_path(self) -> Path:
        """An unused path in the folder that the server can read too."""
        parent = Path(self.setup.options.vllm_shared_dir or self.setup.output_dir).expanduser().resolve()
        return parent / f".vllm-{secrets.token_hex(8)}"

    def _post_load_request(self, route: str, body: dict[str, Any]) -> None:
        """Ask the server to load a folder. If it refuses, the error names the likely causes."""
        try:
            self.client.post(route, body)
        except RequestRefused as error:
            raise RunError(f"{error} {_LOAD_ADVICE}") from error

    def _post_cleanup_request(self, route: str, body: dict[str, Any] | None = None) -> None:
        """Post once, and ignore a failure: there was nothing to undo, or the server is down, as other requests show."""
        with suppress(RunError), closing(VllmClient(self.client.url, timeout=30)) as client:
            client.post(route, body, retry=False)


class FolderTransfer(WeightTransfer):
    """Writes all weights to a temporary folder, from which the server reloads them."""

    description = "through a shared folder"

    def send(self) -> None:
        self.ranks.read_on_first(self._unsharded_weights(), self._write_and_load)

    def _write_and_load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        folder = self._new_folder_path()
        try:
            write_weights(weights, folder)
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self._post_load_request("/collective_rpc", reload)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class AdapterTransfer(WeightTransfer):
    """Saves only the LoRA adapter to a folder, which the server loads under a new name each time."""

    description = "as a LoRA adapter, through a shared folder"
    _loaded_folder: Path | None = None  # it is kept while the adapter is loaded, as the server may read it again

    def send(self) -> None:
        folder = self._new_folder_path()
        self.setup.sharder.save(folder, "float32")
        self.ranks.on_first(lambda: self._replace_adapter(folder))

    def close(self) -> None:
        if self._loaded_folder:
            self._post_cleanup_request("/v1/unload_lora_adapter", {"lora_name": self.model_name})
            shutil.rmtree(self._loaded_folder, ignore_errors=True)
            self._loaded_folder = None

    def _replace_adapter(self, folder: Path) -> None:
        self.close()  # unloads the previous one
        self._loaded_folder = folder
        self.model_name = f"policy-zoo{folder.name}"
        self._post_load_request("/v1/load_lora_adapter", {"lora_name": self.model_name, "lora_path": str(folder)})


class NcclTransfer(WeightTransfer):
    """Broadcasts the weights from rank 0's GPU to the server's, in vLLM's unpacked protocol.

    For each bucket of weights, an HTTP request lists their names, dtypes and shapes. The tensors are broadcast one by
    one while that request is open.
    """

    description = "by NCCL"
    _group: Any = None  # the NCCL communicator of rank 0 and the server's workers

    def send(self) -> None:
        self.ranks.read_on_first(self._unsharded_weights(), self._update_server)

    def close(self) -> None:
        if self._group:
            with suppress(RunError):
                shutdown_request = self._post_in_background("/shutdown_weight_transfer_engine", {})
                self._group.destroy()
                shutdown_request.result()

    def _update_server(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        if not self._group:
            self._group = self._create_group()
        self.client.post("/pause")
        try:
            self.client.post("/start_weight_update", retry=False)
            self._broadcast(weights)
            self.client.post("/finish_weight_update", retry=False)
        except BaseException:
            # Broadcasts that nobody receives would block the GPU, and with it the checkpoint. This aborts them.
            self._group.destroy()
            self._group = None
            for route in ("/finish_weight_update", "/shutdown_weight_transfer_engine", "/resume"):
                self._post_cleanup_request(route)
            raise
        self.client.post("/resume")

    def _broadcast(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for bucket in buckets(weights, BUCKET_BYTES):
            tensors = [tensor.to(self.ranks.device).contiguous() for tensor in bucket.values()]
            update_info = {
                "names": list(bucket),
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
                "shapes": [list(tensor.shape) for tensor in tensors],
            }
            update_request = self._post_in_background("/update_weights", {"update_info": update_info})
            for tensor in tensors:
                self._group.broadcast(tensor, src=0, stream=torch.cuda.current_stream())
            update_request.result()
            torch.cuda.current_stream().synchronize()

    def _create_group(self) -> Any:
        """Form an NCCL group in which this process is rank 0, and the server's workers are the other ranks."""
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        host, family = self._own_address()
        port = self.setup.options.vllm_group_port
        world_size = self.client.get("/get_world_size")["world_size"] + 1
        rendezvous = {"master_address": host, "master_port": port, "world_size": world_size}
        init_info = rendezvous | {"rank_offset": 1, "packed": False}
        join_request = None
        try:
            socket.create_server((host, port), family=family).close()  # a busy port fails before the server is asked
            join_request = self._post_in_background("/init_weight_transfer_engine", {"init_info": init_info})
            group = trainer_init(rendezvous)
        except (OSError, RuntimeError) as error:
            server_error = join_request.exception() if join_request and join_request.done() else None
            raise RunError(
                f"Cannot form an NCCL group with the vLLM server at {host}, port {port}: "
                f"{first_line(server_error or error)}\n"
                "Give a free --vllm_group_port that the server can reach, and keep the two on different GPUs."
            ) from error
        join_request.result()
        return group

    def _own_address(self) -> tuple[str, socket.AddressFamily]:
        """The IP address at which the server can reach this machine, and its family."""
        server = self.client.address
        server_host = str(server.host).strip("[]")  # a URL has brackets around an IPv6 address
        server_port = server.port or {"http": 80, "https": 443}[str(server.scheme)]
        with socket.create_connection((server_host, server_port), timeout=10) as connection:
            return connection.getsockname()[0], connection.family

    def _post_in_background(self, route: str, body: dict[str, Any]) -> Future[Any]:
        """Post from a thread, for a request that the server answers only after an NCCL call of ours."""
        executor = ThreadPoolExecutor(1)
        request = executor.submit(self.client.post, route, body, retry=False)
        executor.shutdown(wait=False)
        return request
