"""Keeping the policy's weights on a run's servers, as they die and come back."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from rollout.engines.servers.inference_server import InferenceServer, ServerTraits
from rollout.engines.servers.server_client import ServerLost
from rollout.engines.servers.server_roster import ServerRoster, ServerStatus
from rollout.engines.servers.weight_transfers import AdapterTransfer, DiskTransfer, WeightTransfer, WeightUpdate
from rollout.interface import Setup
from sharding import RunError, UserError

log = logging.getLogger("policy_zoo")

WATCH_SECONDS = 1.0  # between two looks at a server that is out of use
FLUSH_DELAYS = (0.5, 2, 5)  # seconds before each retry, in which aborted requests leave the server

# A weight version is one of these prefixes, the run's name and a random suffix. The prefix tells a later run whether
# the server still has the weights that it started with, which a LoRA adapter needs as its base.
_CHANGED_WEIGHTS = "policy-zoo changed "
_ORIGINAL_WEIGHTS = "policy-zoo original "


def weights_lost(server: InferenceServer) -> ServerLost:
    """The error for a server whose weight version is not the one that it was given."""
    return ServerLost(
        f"{server.client.title} no longer holds this run's weights: it was restarted, or another run uses it."
    )


def check_alike(server: InferenceServer, found: ServerTraits, expected: ServerTraits) -> None:
    """Raise UserError unless `server`, whose traits are `found`, gives the samples that one with `expected` would."""
    if found.dtype != expected.dtype:
        difference = f"computes in {found.dtype}, and the run's other servers in {expected.dtype}"
    elif found.untempered != expected.untempered:
        difference = "reports another kind of log-probs than the run's other servers"
    else:
        return
    raise UserError(f"{server.client.title} {difference}. Start them all with the same flags.")


class ServerPool:
    """Sends the weights to all servers, and keeps the roster of those that hold them.

    An update labels a server's weights first, then loads them, and then reads the label back. A restart loses the
    label. So once the roster has it, a server that shows that label has had those weights ever since.

    Between syncs, a thread in rank 0 watches each server that is out of use, and updates it when it is back.

    Args:
        urls: The servers' addresses.
        connect: Makes a connection to the server at a URL.
        setup: The Rollout's.
        traits: What the servers had in common at the start.
        transfer: How the weights reach them.
    """

    def __init__(
        self,
        urls: list[str],
        connect: Callable[[str], InferenceServer],
        setup: Setup,
        traits: ServerTraits,
        transfer: WeightTransfer,
    ) -> None:
        self._connect = connect
        self._setup = setup
        self._ranks = setup.sharder.ranks
        self._traits = traits
        self._transfer = transfer
        self._run_name = self._ranks.on_first(lambda: secrets.token_hex(8))
        self.roster = ServerRoster(urls, self._ranks, f"servers/{self._run_name}")

        self._has_synced = False
        self._closed = threading.Event()
        self._locks = {url: threading.Lock() for url in urls}  # held while a server's weights or status change
        self._loss_lock = threading.Lock()  # for `close`, which cannot wait for those
        self._silent: set[str] = set()  # out of use, and not seen to answer since
        self._unfit: set[str] = set()  # back, but its update has failed, so it waits for a sync or another restart

    def sync(self) -> None:
        """Send the policy's weights to every server that answers, or raise RunError. All ranks call it."""
        self._ranks.on_first(lambda: None)  # another rank may still be sampling, and need the watching threads
        with ExitStack() as locks:
            for url in self.roster.urls:
                locks.enter_context(self._locks[url])
            # If that leaves none, any may have come back just now, or have been held up by another's death.
            if not self._send_weights(skipped=set(self._silent)) and not self._send_weights(skipped=set()):
                self._ranks.on_first(self._raise_none_left)
        if not self._has_synced and self._ranks.rank == 0:
            for url in self.roster.urls:
                threading.Thread(target=self._watch, args=[url], daemon=True).start()
        self._has_synced = True

    def close(self) -> None:
        """Stop watching, and remove what the transfer has left."""
        self._closed.set()
        if self._ranks.rank != 0:
            return
        with suppress(RuntimeError):  # the ranks' store may have gone with a failed rank
            for url in self.roster.urls:
                self._take_in_loss(url)  # for its warning
        with ExitStack() as connections:
            urls = [url for url in self.roster.urls if url not in self._silent]
            self._transfer.close([connections.enter_context(closing(self._connect(url))) for url in urls])

    def _raise_none_left(self) -> None:
        raise RunError(self.roster.describe_losses())

    def _send_weights(self, skipped: set[str]) -> bool:
        """Update all servers but the `skipped`, and return whether any has the weights. All ranks call it."""
        with ExitStack() as connections:
            urls = []
            if self._ranks.rank == 0:
                for url in self.roster.urls:
                    self._take_in_loss(url)
                urls = [url for url in self.roster.urls if url not in skipped]
            update = self._new_update(connections.enter_context(closing(self._connect(url))) for url in urls)

            def begin() -> bool:
                update.on_each(self._label)
                update.returning = {url for url in urls if self.roster.status(url).cause}
                return bool(update.versions)

            if self._ranks.on_first(begin):
                self._transfer.send(update)
            return self._ranks.on_first(lambda: self._finish(update))

    def _new_update(self, servers: Iterable[InferenceServer]) -> WeightUpdate:
        prefix = _ORIGINAL_WEIGHTS if isinstance(self._transfer, AdapterTransfer) else _CHANGED_WEIGHTS
        return WeightUpdate({server: f"{prefix}{self._run_name} {secrets.token_hex(8)}" for server in servers})

    def _label(self, server: InferenceServer, version: str) -> None:
        """The first stage of an update. A server that may have been restarted is checked as it was at the start."""
        expected = self.roster.status(server.url).version
        if expected is None and self._has_synced and not server.client.is_up(server.probe_route):
            raise ServerLost(self.roster.status(server.url).cause)  # without a request's retries and long time-out
        found = server.weight_version()
        if self._has_synced and found != expected:
            if found != server.initial_version and self._run_name not in found:
                raise RunError(
                    f"{server.client.title} no longer holds this run's weights, but {found!r}, so another run uses "
                    "it. Give each run servers of its own."
                )
            if expected is not None:
                self._drop(server.url, weights_lost(server))
            check_alike(server, server.check(self._setup), self._traits)

        if version.startswith(_ORIGINAL_WEIGHTS) and found.startswith(_CHANGED_WEIGHTS):
            log.info("An earlier run has changed the weights at %s, so it reloads its own model.", server.url)
            server.load_base_weights(found)
        server.set_weight_version(version)

    def _confirm(self, server: InferenceServer, version: str) -> None:
        """The last stage of an update."""
        for delay in (0, *FLUSH_DELAYS):
            time.sleep(delay)
            if server.flush_cache():
                break
        else:
            raise RunError(f"{server.client.title} cannot clear its prefix cache, as it has other clients. Stop them.")
        if server.weight_version() != version:
            raise weights_lost(server)

    def _finish(self, update: WeightUpdate) -> bool:
        """Put the outcome of `update` in the roster, and return whether any of its servers has the weights."""
        update.on_each(self._confirm)
        for server, version in update.versions.items():
            if self.roster.status(server.url).cause:
                log.info("%s is back, and has the current weights.", server.client.title)
            self._silent.discard(server.url)
            self._unfit.discard(server.url)
            self.roster.set_status(server.url, ServerStatus(version=version))
        for url, error in update.failures.items():
            self._drop(url, error)
        return bool(update.versions)

    def _drop(self, url: str, error: Exception) -> None:
        """Take a server out of use. There is one warning for that, and one more if it comes back unfit."""
        status = self.roster.status(url)
        is_unfit = not isinstance(error, ServerLost)
        is_news = not status.cause or (is_unfit and url not in self._unfit)
        if is_news and len(self.roster.urls) > 1:
            log.warning("%s\nIts requests go to the other servers, until it is back and has the weights.", error)
        elif is_news and not is_unfit:
            log.warning("%s\nThe run can go on only if it is back.", error)
        (self._unfit if is_unfit else self._silent).add(url)
        self.roster.set_status(url, ServerStatus(cause=str(error), attempts=status.attempts))

    def _take_in_loss(self, url: str) -> None:
        with self._loss_lock:
            version = self.roster.status(url).version
            cause = self.roster.loss(version) if version else None
            if cause is not None:
                self._drop(url, ServerLost(cause))

    def _watch(self, url: str) -> None:
        while not self._closed.wait(WATCH_SECONDS):
            with self._locks[url]:
                self._take_in_loss(url)
                if self.roster.status(url).version:
                    continue
            with closing(self._connect(url)) as server:
                is_up = server.client.is_up(server.probe_route)  # without the lock, as it can be slow
                with self._locks[url]:
                    if not self.roster.status(url).version and not self._closed.is_set():
                        self._try_to_bring_back(server, is_up)

    def _try_to_bring_back(self, server: InferenceServer, is_up: bool) -> None:
        url = server.url
        if is_up:
            self._silent.discard(url)
        else:
            self._silent.add(url)
            self._unfit.discard(url)
        # Only a folder still has the sync's weights. The policy may have been updated since.
        if is_up and url not in self._unfit and isinstance(self._transfer, DiskTransfer):
            update = self._new_update([server])
            update.on_each(self._label)
            self._transfer.send_again(update)
            if self._closed.is_set() or self._finish(update):  # closing removes the folder, which fails the update
                return
        status = self.roster.status(url)
        self.roster.set_status(url, replace(status, attempts=status.attempts + 1))
