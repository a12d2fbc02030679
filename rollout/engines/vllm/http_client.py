"""HTTP requests to a vLLM server, with time limits and bounded retries."""

from __future__ import annotations

import logging
import os
import time
from typing import Any

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, ReadTimeoutError

from sharding import RunError, UserError

log = logging.getLogger("policy_zoo")

RETRY_DELAYS = (0.5, 2, 5)  # seconds before each retry
_BUSY_STATUSES = (429, 502, 503, 504)


class RequestRefused(RunError):
    """The server answered with an error that a retry would not fix."""


class VllmClient:
    """An HTTP client for one vLLM server. It sends `VLLM_API_KEY` if that is set, and threads may share it.

    A broken connection or a busy server is retried. Any other error status raises RequestRefused. A time-out, or a
    failure of the last retry, raises RunError.

    Args:
        url: The server's address, with or without `/v1` at its end.
        timeout: Seconds to wait for a response.
        connections: How many connections to keep open.
    """

    def __init__(self, url: str, timeout: float, connections: int = 1) -> None:
        try:
            self.address = urllib3.util.parse_url(url)
        except LocationParseError:
            self.address = urllib3.util.Url()
        if self.address.scheme not in ("http", "https") or not self.address.host:
            raise UserError(f"--vllm_server_base_url {url!r} is no HTTP address. Give one like http://127.0.0.1:8000.")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.timeout = timeout
        api_key = os.environ.get("VLLM_API_KEY")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._pool = urllib3.PoolManager(headers=headers, maxsize=connections, retries=False)

    def wait(self, seconds: float) -> None:
        """Wait until the server is up. Raises UserError if that takes more than `seconds`."""
        deadline = time.monotonic() + seconds
        has_logged = False
        while not self._is_up(timeout=min(seconds, 10)):
            if time.monotonic() > deadline:
                raise UserError(
                    f"No vLLM server answers at {self.url} after {seconds:g} s. Start it, check "
                    "--vllm_server_base_url, or raise --vllm_server_timeout."
                )
            if not has_logged:
                log.info("Waiting for the vLLM server at %s.", self.url)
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

    def close(self) -> None:
        """Close the open connections."""
        self._pool.clear()

    def _is_up(self, timeout: float) -> bool:
        try:
            response = self._pool.request("GET", f"{self.url}/health", timeout=timeout)
        except HTTPError:
            return False
        return response.status not in _BUSY_STATUSES

    def _request(self, method: str, route: str, body: dict[str, Any] | None, retry_delays: tuple[float, ...]) -> Any:
        server = f"The vLLM server at {self.url}"
        timeout = urllib3.Timeout(connect=10, read=self.timeout)
        for delay in (0, *retry_delays):
            time.sleep(delay)
            try:
                response = self._pool.request(method, self.url + route, json=body, timeout=timeout)
            except ReadTimeoutError as error:
                raise RunError(
                    f"{server} has not answered {route} in {self.timeout:g} s. See its log, or raise "
                    "--vllm_request_timeout."
                ) from error
            except HTTPError as error:
                cause = str(error).rpartition(">: ")[2]  # without the connection's repr, which urllib3 puts first
                continue

            if response.status == 200:
                is_json = "json" in response.headers.get("content-type", "")
                return response.json() if is_json else None
            cause = f"status {response.status}, {response.data[:500].decode(errors='replace')}"
            if response.status not in _BUSY_STATUSES:
                raise RequestRefused(f"{server} refused {route} with {cause}\nSee its log.")
        attempts = len(retry_delays) + 1
        raise RunError(f"{server} has gone: {cause}. It was tried {attempts} time(s). See its log, and restart it.")
