"""Broadcasting the policy's weights to vLLM servers by NCCL."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from concurrent.futures import Future, wait
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rollout.engines.servers.broadcasting import BUCKET_BYTES, own_address, post_to_all, wait_for_all
from rollout.engines.servers.inference_server import InferenceServer
from rollout.engines.servers.server_client import ServerLost
from rollout.engines.servers.weight_transfers import WeightTransfer, WeightUpdate
from sharding import RunError, first_line
from sharding.daemon_threads import in_background
from sharding.state.save_pretrained import buckets


class NcclTransfer(WeightTransfer):
    """Broadcasts the weights from rank 0's GPU to all servers' at once, in vLLM's unpacked protocol.

    For each bucket of weights, an HTTP request lists their names, dtypes and shapes. The tensors are broadcast one by
    one while those requests are open.

    An NCCL group cannot lose or gain a member. It is formed anew when the servers change, and one that dies in an
    update fails it for all. The pool then tries once more, with those that still answer.
    """

    description = "by NCCL"
    _group: Any = None  # the NCCL communicator of rank 0 and the servers' workers
    _members: frozenset[str] = frozenset()  # those servers' URLs
    _ever_members: frozenset[str] = frozenset()  # one that was out of reach may still be in an earlier group

    def send(self, update: WeightUpdate) -> None:
        self.ranks.read_on_first(self._unsharded_weights(), lambda weights: self._update_servers(update, weights))

    def close(self, servers: list[InferenceServer]) -> None:
        self._leave_group([server for server in servers if server.url in self._ever_members])

    def _update_servers(self, update: WeightUpdate, weights: Iterator[tuple[str, Tensor]]) -> None:
        servers = list(update.versions)
        urls = frozenset(server.url for server in servers)
        try:
            if update.returning or urls != self._members:
                self.close(servers)
                self._members = urls
                self._ever_members |= urls
                self._create_group(servers)
            wait_for_all(post_to_all(servers, "/pause"))
            wait_for_all(post_to_all(servers, "/start_weight_update"))
            self._broadcast(servers, weights)
            wait_for_all(post_to_all(servers, "/finish_weight_update"))
        except BaseException as error:
            self._abandon_update(servers)
            if not isinstance(error, RunError):
                raise
            for server in servers:
                update.fail(server, ServerLost(f"{server.client.title} has not got the weights by NCCL. {error}"))
            return
        update.on_each(lambda server, _: server.client.post("/resume"))

    def _abandon_update(self, servers: list[InferenceServer]) -> None:
        # Broadcasts that nobody receives would block the GPU, and with it the checkpoint. This aborts them.
        self._destroy_group()
        for route in ("/finish_weight_update", "/shutdown_weight_transfer_engine", "/resume"):
            wait([in_background(server.client.try_post, route) for server in servers])

    def _leave_group(self, members: list[InferenceServer]) -> None:
        shutdowns = [
            in_background(server.client.try_post, "/shutdown_weight_transfer_engine", {}) for server in members
        ]
        self._destroy_group()
        wait(shutdowns)

    def _destroy_group(self) -> None:
        if self._group:
            self._group.destroy()
        self._group = None
        self._members = frozenset()

    def _broadcast(self, servers: list[InferenceServer], weights: Iterator[tuple[str, Tensor]]) -> None:
        for bucket in buckets(weights, BUCKET_BYTES):
            tensors = [tensor.to(self.ranks.device).contiguous() for tensor in bucket.values()]
            update_info = {
                "names": list(bucket),
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
                "shapes": [list(tensor.shape) for tensor in tensors],
            }
            update_requests = post_to_all(servers, "/update_weights", {"update_info": update_info})
            for tensor in tensors:
                self._group.broadcast(tensor, src=0, stream=torch.cuda.current_stream())
            wait_for_all(update_requests)
            torch.cuda.current_stream().synchronize()

    def _create_group(self, servers: list[InferenceServer]) -> None:
        """Form an NCCL group in which this process is rank 0, and each server's workers are the next ranks."""
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        port = self.setup.options.vllm_group_port
        worker_counts = [server.client.get("/get_world_size")["world_size"] for server in servers]
        *rank_offsets, world_size = accumulate(worker_counts, initial=1)
        join_requests: list[Future[Any]] = []
        try:
            host, family = own_address(servers[0])
            socket.create_server((host, port), family=family).close()  # a busy port fails before a server is asked
            rendezvous = {"master_address": host, "master_port": port, "world_size": world_size}
            for server, rank_offset in zip(servers, rank_offsets, strict=True):
                init_info = rendezvous | {"rank_offset": rank_offset, "packed": False}
                join_requests += post_to_all([server], "/init_weight_transfer_engine", {"init_info": init_info})
            self._group = trainer_init(rendezvous)
        except (OSError, RuntimeError) as error:
            server_errors = [request.exception() for request in join_requests if request.done()]
            raise RunError(
                f"Cannot form an NCCL group at port {port}: {first_line(next(filter(None, server_errors), error))}\n"
                "Give a free --vllm_group_port that the servers can reach, and keep them off the trainer's GPUs."
            ) from error
        wait_for_all(join_requests)
