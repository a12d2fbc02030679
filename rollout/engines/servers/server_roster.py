"""Which servers hold the current weights, as all ranks see it at any moment."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class ServerStatus:
    """What rank 0 knows of a server.

    Attributes:
        version: The label of its weights, or None if it is out of use. No two weight updates have the same.
        cause: Why it is out of use.
        attempts: How often rank 0 has since tried to bring it back.
    """

    version: str | None = None
    cause: str = ""
    attempts: int = 0


class ServerRoster:
    """The status of each server. It uses no collective, so any thread of any rank may call it at any time.

    Only rank 0 sets a status. Any rank can report that a server is lost, which takes it out of use in all.

    Args:
        urls: The servers' addresses.
        ranks: The run's.
        name: A name that is the same in all ranks, and that no other roster has.
    """

    def __init__(self, urls: list[str], ranks: Ranks, name: str) -> None:
        self.urls = urls
        self._ranks = ranks
        self._name = name

    def status(self, url: str) -> ServerStatus:
        """The status that rank 0 last gave the server at `url`."""
        return ServerStatus(**json.loads(self._ranks.published(f"{self._name}/status/{url}") or "{}"))

    def set_status(self, url: str, status: ServerStatus) -> None:
        """Give the server at `url` this `status`."""
        self._ranks.publish(f"{self._name}/status/{url}", json.dumps(asdict(status)))

    def report_loss(self, version: str, cause: str) -> None:
        """Say that the server with the weights `version` is lost. The first `cause` is kept."""
        if self.loss(version) is None:
            self._ranks.publish(f"{self._name}/loss/{version}", cause)

    def loss(self, version: str) -> str | None:
        """The cause, if a rank has reported the server with the weights `version` as lost."""
        return self._ranks.published(f"{self._name}/loss/{version}")

    def live_versions(self) -> dict[str, str]:
        """The weight version of each server that may get requests, by URL."""
        versions = {url: self.status(url).version for url in self.urls}
        return {url: version for url, version in versions.items() if version and self.loss(version) is None}

    def describe_losses(self) -> str:
        """The message with which a run stops when no server is left."""
        causes = [self.status(url).cause for url in self.urls]
        return "\n".join(causes if len(causes) == 1 else [f"None of the {len(causes)} servers is left.", *causes])
