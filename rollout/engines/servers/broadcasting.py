"""What the transfers share that broadcast weights to servers, in a process group."""

from __future__ import annotations

import socket
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from rollout.engines.servers.inference_server import InferenceServer
from sharding.daemon_threads import in_background

BUCKET_BYTES = 256 << 20  # of weights in one update request


def post_to_all(servers: Iterable[InferenceServer], route: str, body: Any = None) -> list[Future[Any]]:
    """Post once to each server, from threads: some requests are answered only after a collective of ours."""
    return [in_background(server.client.post, route, body, False) for server in servers]


def wait_for_all(requests: list[Future[Any]]) -> None:
    """Raises as soon as one fails, as the others may be waiting for that server."""
    for request in wait(requests, return_when=FIRST_EXCEPTION).done:
        request.result()


def own_address(server: InferenceServer) -> tuple[str, socket.AddressFamily]:
    """The IP address at which `server` can reach this machine, and its family."""
    address = server.client.address
    host = str(address.host).strip("[]")  # a URL has brackets around an IPv6 address
    port = address.port or {"http": 80, "https": 443}[str(address.scheme)]
    with socket.create_connection((host, port), timeout=10) as connection:
        return connection.getsockname()[0], connection.family
