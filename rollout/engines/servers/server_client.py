"""HTTP requests to one inference server, with time limits and bounded retries."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from contextlib import closing, suppress
from typing import Any
from weakref import WeakSet

import urllib3
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError, LocationParseError, ReadTimeoutError

from sharding import RunError, UserError

log = logging.getLogger("policy_zoo")


RETRY_DELAYS = (0.5, 2, 5)  # seconds before each retry
CONNECT_SECONDS = 10
_BUSY_STATUSES = (429, 502, 503, 504)


class RequestRefused(RunError):
    """The server answered with an error that a retry would not fix."""

    status = 0  # the response's HTTP status


class ServerLost(RunError):
    """The server does not answer, or no longer holds the weights that it was given."""


class ServerClient:
    """An HTTP client for one server. Threads may share it.

    A broken connection or a busy server is retried. Any other error status raises RequestRefused. A time-out, or a
    failure of the last retry, raises ServerLost.

    Args:
        engine: The server's kind, such as "vLLM", for messages. `VLLM_API_KEY` or its like is sent if that is set.
        url: The server's address, with or without `/v1` at its end.
        timeout: Seconds to wait for a response.
        connections: How many connections to keep open.

    Attributes:
        title: How a message names the server, at the start of a sentence.
    """

    def __init__(self, engine: str, url: str, timeout: float, connections: int = 1) -> None:
        self.engine = engine
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        self.title = f"The {engine} server at {self.url}"
        try:
            self.address = urllib3.util.parse_url(self.url)
        except LocationParseError:
            self.address = urllib3.util.Url()
        if self.address.scheme not in ("http", "https") or not self.address.host:
            raise UserError(f"--vllm_server_base_url {url!r} is no HTTP address. Give one like http://127.0.0.1:8000.")

        api_key = os.environ.get(f"{engine.upper()}_API_KEY")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._pool = urllib3.connection_from_url(self.url, headers=headers, maxsize=connections, retries=False)
        self._pool.ConnectionCls = self._with_tracking(self._pool.ConnectionCls)

    def is_up(self, route: str, timeout: float = CONNECT_SECONDS) -> bool:
        """Whether the server answers a GET of `route` within `timeout` seconds, and not that it is busy."""
        try:
            return self._send("GET", route, None, timeout).status not in _BUSY_STATUSES
        except HTTPError:
            return False

    def wait(self, seconds: float, route: str = "/health") -> None:
        """Wait until the server answers at `route`. Raises UserError if that takes more than `seconds`."""
        deadline = time.monotonic() + seconds
        has_logged = False
        while not self.is_up(route, min(seconds, CONNECT_SECONDS)):
            if time.monotonic() > deadline:
                raise UserError(
                    f"No {self.engine} server answers at {self.url} after {seconds:g} s. Start it, check "
                    "--vllm_server_base_url, or raise --vllm_server_timeout."
                )
            if not has_logged:
                log.info("Waiting for the %s server at %s.", self.engine, self.url)
                has_logged = True
            time.sleep(min(1, seconds))

    def get(self, route: str) -> Any:
        """GET `route`, and return the response's JSON, or None if it has none."""
        return self._request("GET", route, None, RETRY_DELAYS)

    def post(self, route: str, body: dict[str, Any] | None = None, retry: bool = True) -> Any:
        """POST `body` as JSON to `route`, and return the response's JSON, or None if it has none.

        Turn `retry` off for a request that must not reach the server twice.
        """
        return self._request("POST", route, body, RETRY_DELAYS if retry else ())

    def try_post(self, route: str, body: dict[str, Any] | None = None, timeout: float = 30) -> None:
        """POST once, even after `close`, and ignore a failure: there was nothing to undo, or the server is down."""
        with suppress(RunError), closing(ServerClient(self.engine, self.url, timeout)) as client:
            client.post(route, body, retry=False)

    def close(self) -> None:
        """Break all connections. The requests that other threads have open raise ServerLost, as do later ones."""
        with self._lock:
            self._closed.set()
            sockets = list(self._sockets)
        for open_socket in sockets:
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
        self._pool.close()

    def _with_tracking(self, connection_class: Any) -> Any:
        """A subclass whose sockets `close` can reach. urllib3 itself closes only the idle ones."""

        def connect(connection: HTTPConnection) -> None:
            connection_class.connect(connection)
            with self._lock:
                if self._closed.is_set():
                    raise ConnectionAbortedError
                self._sockets.add(connection.sock)

        return type(connection_class.__name__, (connection_class,), {"connect": connect})

    def _send(self, method: str, route: str, body: dict[str, Any] | None, seconds: float) -> urllib3.BaseHTTPResponse:
        timeout = urllib3.Timeout(connect=min(seconds, CONNECT_SECONDS), read=seconds)
        return self._pool.request(method, (self.address.path or "") + route, json=body, timeout=timeout)

    def _request(self, method: str, route: str, body: dict[str, Any] | None, retry_delays: tuple[float, ...]) -> Any:
        for delay in (0, *retry_delays):
            if self._closed.wait(delay):
                raise ServerLost(f"{self.title} is no longer used.")
            try:
                response = self._send(method, route, body, self.timeout)
            except ReadTimeoutError as error:
                raise ServerLost(
                    f"{self.title} has not answered {route} in {self.timeout:g} s. See its log, or raise "
                    "--vllm_request_timeout."
                ) from error
            except HTTPError as error:
                cause = str(error).rpartition("): ")[2]  # without the connection's name, which urllib3 puts first
                continue

            if response.status == 200:
                is_json = "json" in response.headers.get("content-type", "")
                return response.json() if is_json else None
            cause = f"status {response.status}, {response.data[:500].decode(errors='replace')}"
            if response.status not in _BUSY_STATUSES:
                refusal = RequestRefused(f"{self.title} refused {route} with {cause}\nSee its log.")
                refusal.status = response.status
                raise refusal
        attempts = len(retry_delays) + 1
        raise ServerLost(
            f"{self.title} has gone: {cause}. It was tried {attempts} time(s). See its log, and restart it."
        )
