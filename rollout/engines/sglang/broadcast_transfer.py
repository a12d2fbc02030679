"""Broadcasting the policy's weights to SGLang servers: by NCCL from a GPU, and by gloo from a CPU."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from concurrent.futures import Future, wait
from itertools import accumulate
from typing import Any, cast

from torch import Tensor

from rollout.engines.servers.broadcasting import BUCKET_BYTES, own_address, post_to_all, wait_for_all
from rollout.engines.servers.inference_server import InferenceServer
from rollout.engines.servers.server_client import ServerLost
from rollout.engines.servers.weight_transfers import WeightTransfer, WeightUpdate
from rollout.engines.sglang.sglang_server import SglangServer
from sharding import RunError, first_line
from sharding.daemon_threads import in_background
from sharding.distributed.broadcast_group import BroadcastGroup, Rendezvous, backend_for
from sharding.state.save_pretrained import buckets


class SglangBroadcast(WeightTransfer):
    """Broadcasts the weights from rank 0 to the workers of all servers at once.

    For each bucket of weights, an HTTP request lists their names, dtypes and shapes, and the tensors are broadcast
    while those requests are open. Calls of the group run in threads, so that a server's refusal ends the wait for it.

    A group cannot lose or gain a member. It is formed anew when the servers change, and one that dies in an update
    fails it for all. The pool then tries once more, with those that still answer.
    """

    description = "by broadcast"
    _rendezvous: Rendezvous | None = None
    _group: BroadcastGroup | None = None
    _group_name = ""
    _members: frozenset[str] = frozenset()  # the URLs of the servers in the group

    def send(self, update: WeightUpdate) -> None:
        self.ranks.read_on_first(self._unsharded_weights(), lambda weights: self._update_servers(update, weights))

    def close(self, servers: list[InferenceServer]) -> None:
        self._leave_group(servers)
        self._rendezvous = None  # which frees its port

    def _update_servers(self, update: WeightUpdate, weights: Iterator[tuple[str, Tensor]]) -> None:
        servers = list(update.versions)
        try:
            if update.returning or self._members != {server.url for server in servers}:
                self._leave_group(servers)
                self._form_group(servers)
            wait_for_all(post_to_all(servers, "/begin_weight_update", {}))
            for bucket in buckets(weights, BUCKET_BYTES):
                self._broadcast(servers, bucket)
            wait_for_all(post_to_all(servers, "/end_weight_update", {}))
        except BaseException as error:
            self._leave_group(servers)
            wait([in_background(server.client.try_post, "/end_weight_update", {}) for server in servers])
            if not isinstance(error, RunError):
                raise
            for server in servers:
                update.fail(server, ServerLost(f"{server.client.title} has not got the weights by broadcast. {error}"))

    def _form_group(self, servers: list[InferenceServer]) -> None:
        """Form a group in which this process is rank 0, and each server's workers are the next ranks."""
        rendezvous = self._open_rendezvous(servers[0])
        worker_counts = [cast(SglangServer, server).info["tp_size"] for server in servers]
        *rank_offsets, world_size = accumulate(worker_counts, initial=1)
        self._group_name = f"policy-zoo-{secrets.token_hex(8)}"  # a server keeps the groups that a killed run has left
        self._members = frozenset(server.url for server in servers)
        body = {
            "master_address": rendezvous.host,
            "master_port": rendezvous.port,
            "world_size": world_size,
            "group_name": self._group_name,
            "backend": backend_for(self.ranks.device),
        }
        joins = []
        for server, rank_offset in zip(servers, rank_offsets, strict=True):
            joins += post_to_all([server], "/init_weights_update_group", body | {"rank_offset": rank_offset})
        group = in_background(BroadcastGroup, rendezvous, self._group_name, world_size, self.ranks.device)
        _wait_for_group([*joins, group])
        self._group = group.result()

    def _open_rendezvous(self, server: InferenceServer) -> Rendezvous:
        if self._rendezvous is None:
            options = self.setup.options
            try:
                host, family = own_address(server)
                self._rendezvous = Rendezvous(host, options.vllm_group_port, family, options.vllm_request_timeout)
            except OSError as error:
                raise RunError(
                    f"Cannot listen at port {options.vllm_group_port}: {first_line(error)}\n"
                    "Give a free --server_group_port that the servers can reach."
                ) from error
        return self._rendezvous

    def _broadcast(self, servers: list[InferenceServer], bucket: dict[str, Tensor]) -> None:
        assert self._group is not None
        tensors = [tensor.to(self.ranks.device).contiguous() for tensor in bucket.values()]
        body = {
            "names": list(bucket),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
            "group_name": self._group_name,
            "flush_cache": False,  # once is enough, after the last bucket
        }
        receipts = post_to_all(servers, "/update_weights_from_distributed", body)
        _wait_for_group([*receipts, in_background(self._group.broadcast, tensors)])

    def _leave_group(self, servers: list[InferenceServer]) -> None:
        body = {"group_name": self._group_name}
        members = [server for server in servers if server.url in self._members]
        exits = [in_background(server.client.try_post, "/destroy_weights_update_group", body) for server in members]
        if self._group is not None:
            self._group.close()  # a broadcast that nobody receives would block the GPU, and with it the checkpoint
        self._group = None
        self._members = frozenset()
        wait(exits)


def _wait_for_group(calls: list[Future[Any]]) -> None:
    """Wait for the servers' requests and for our call of the group. A failure of either raises RunError."""
    try:
        wait_for_all(calls)
    except RunError:
        raise
    except RuntimeError as error:
        raise RunError(
            f"{first_line(error)}\nThe servers have to reach --server_group_port, and to run on other GPUs than the "
            "trainer."
        ) from error
