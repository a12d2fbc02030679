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

PAUSES = (0.5, 2, 5)  # seconds before each retry
_BUSY = (429, 502, 503, 504)


class Refused(RunError):
    """The server answered with an error."""


class Client:
    def __init__(self, url: str, timeout: float, connections: int = 1) -> None:
        try:
            self.address = urllib3.util.parse_url(url)
        except LocationParseError:
            self.address = urllib3.util.Url()
        if self.address.scheme not in ("http", "https") or not self.address.host:
            raise UserError(f"--vllm_server_base_url {url!r} is no HTTP address. Give one like http://127.0.0.1:8000.")
        self.url, self.timeout = url.rstrip("/").removesuffix("/v1"), timeout
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
        self._pool = urllib3.PoolManager(headers=headers, maxsize=connections, retries=False)

    def wait(self, seconds: float) -> None:
        """Until the server is up."""
        deadline, told = time.monotonic() + seconds, False
        while True:
            try:
                if self._pool.request("GET", f"{self.url}/health", timeout=min(seconds, 10)).status not in _BUSY:
                    return
            except HTTPError:
                pass
            if time.monotonic() > deadline:
                raise UserError(
                    f"No vLLM server answers at {self.url} after {seconds:g} s. Start it, check "
                    "--vllm_server_base_url, or raise --vllm_server_timeout."
                )
            if not told:
                log.info("Waiting for the vLLM server at %s.", self.url)
                told = True
            time.sleep(min(1, seconds))

    def get(self, route: str) -> Any:
        return self._request("GET", route, None, PAUSES)

    def post(self, route: str, body: dict[str, Any] | None = None, repeatable: bool = True) -> Any:
        return self._request("POST", route, body, PAUSES if repeatable else ())

    def _request(self, method: str, route: str, body: dict[str, Any] | None, pauses: tuple[float, ...]) -> Any:
        server, timeout = f"The vLLM server at {self.url}", urllib3.Timeout(connect=10, read=self.timeout)
        for pause in (0, *pauses):
            time.sleep(pause)
            try:
                response = self._pool.request(method, self.url + route, json=body, timeout=timeout)
            except ReadTimeoutError as error:
                raise RunError(
                    f"{server} has not answered {route} in {self.timeout:g} s. See its log, or raise "
                    "--vllm_request_timeout."
                ) from error
            except HTTPError as error:
                cause = str(error).rpartition(">: ")[2]
                continue
            cause = f"status {response.status}, {response.data[:500].decode(errors='replace')}"
            if response.status == 200:
                return response.json() if "json" in response.headers.get("content-type", "") else None
            if response.status not in _BUSY:
                raise Refused(f"{server} refused {route} with {cause}\nSee its log.")
        raise RunError(
            f"{server} has gone: {cause}. It was tried {len(pauses) + 1} time(s). See its log, and restart it."
        )

    def close(self) -> None:
        self._pool.clear()
