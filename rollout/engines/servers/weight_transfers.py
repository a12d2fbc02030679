"""The ways in which the policy's weights reach servers of any engine: through a folder, or as a LoRA adapter."""

from __future__ import annotations

import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from rollout.engines.servers.inference_server import InferenceServer, ServerTraits
from rollout.engines.servers.server_client import RequestRefused
from rollout.interface import Setup
from sharding import RunError, UserError, first_line
from sharding.daemon_threads import in_background
from sharding.state.save_pretrained import write_weights

_LOAD_ADVICE = "It has to serve the policy's architecture, and to see --vllm_shared_dir under the same path."


class WeightUpdate:
    """The servers that are getting one set of weights. A server that fails a stage takes no part in the later ones.

    Attributes:
        versions: The servers that are still in it, each with the version that its new weights get.
        failures: Why each of the others is not, by URL.
        returning: The URLs of those that may have been restarted since their last update.
    """

    def __init__(self, versions: Mapping[InferenceServer, str]) -> None:
        self.versions = dict(versions)
        self.failures: dict[str, Exception] = {}
        self.returning: set[str] = set()

    def on_each(self, stage: Callable[[InferenceServer, str], object]) -> None:
        """Call `stage(server, version)` for all of the servers at once."""
        calls = {server: in_background(stage, server, version) for server, version in self.versions.items()}
        wait(calls.values())
        for server, call in calls.items():
            error = call.exception()
            if isinstance(error, Exception):
                self.fail(server, error)

    def fail(self, server: InferenceServer, error: Exception) -> None:
        """Leave `server` out from here on, because of `error`."""
        if not isinstance(error, RunError | UserError):  # such as a reply that lacks a key
            error = RunError(f"{server.client.title} gave a reply that cannot be used: {first_line(error)}")
        del self.versions[server]
        self.failures[server.url] = error


class WeightTransfer(ABC):
    """One way to send the policy's weights to the servers. Every rank has one, and rank 0 talks to the servers.

    Args:
        setup: The Rollout's.
        traits: What all of the servers have in common.

    Attributes:
        description: How the weights travel, for the log.
        adapter: The name of the LoRA adapter that a request has to ask for, if the weights go as one.
    """

    description: ClassVar[str]
    adapter: str | None = None

    def __init__(self, setup: Setup, traits: ServerTraits) -> None:
        self.setup = setup
        self.ranks = setup.sharder.ranks
        self.dtype = getattr(torch, traits.dtype)

    @abstractmethod
    def send(self, update: WeightUpdate) -> None:
        """Send the policy's current weights to the servers of `update`, which has some only in rank 0.

        Every rank calls it, to gather the weights. A server's fault is not raised, but noted in `update`.
        """

    def close(self, servers: list[InferenceServer]) -> None:
        """Remove what the transfer has left on these live `servers`, and on disk. Only rank 0 calls it."""
        return

    def _unsharded_weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.setup.sharder.stream_as(self.dtype)


class DiskTransfer(WeightTransfer):
    """Writes a folder once, which all servers read. It stays until the next, for a server that comes back meanwhile."""

    _folder: Path | None = None

    def send(self, update: WeightUpdate) -> None:
        self._write(self.ranks.on_first(self._replace_folder))
        self.ranks.on_first(lambda: self.send_again(update))

    def send_again(self, update: WeightUpdate) -> None:
        """Have the servers of `update` load the weights of the last `send`. This needs neither the policy nor ranks."""
        update.on_each(self._load_with_advice)

    def close(self, servers: list[InferenceServer]) -> None:
        self._remove_folder()

    @abstractmethod
    def _write(self, folder: Path) -> None:
        """Every rank calls it."""

    @abstractmethod
    def _load(self, server: InferenceServer, folder: Path, version: str) -> None: ...

    def _load_with_advice(self, server: InferenceServer, version: str) -> None:
        assert self._folder is not None
        try:
            self._load(server, self._folder, version)
        except RequestRefused as error:
            raise RequestRefused(f"{error} {_LOAD_ADVICE}") from error

    def _replace_folder(self) -> Path:
        self._remove_folder()
        parent = Path(self.setup.options.vllm_shared_dir or self.setup.output_dir).expanduser().resolve()
        self._folder = parent / f".vllm-{secrets.token_hex(8)}"  # a run removes those that a killed one has left
        return self._folder

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class FolderTransfer(DiskTransfer):
    """Writes all weights to a folder, from which the servers reload them."""

    description = "through a shared folder"

    def _write(self, folder: Path) -> None:
        self.ranks.read_on_first(self._unsharded_weights(), lambda weights: write_weights(weights, folder))

    def _load(self, server: InferenceServer, folder: Path, version: str) -> None:
        server.load_weights(folder, version)


class AdapterTransfer(DiskTransfer):
    """Saves only the LoRA adapter to a folder, which the servers load under a new name each time."""

    description = "as a LoRA adapter, through a shared folder"

    def __init__(self, setup: Setup, traits: ServerTraits) -> None:
        super().__init__(setup, traits)
        self._loaded: dict[str, str] = {}  # the name of the last adapter that went to each URL

    def close(self, servers: list[InferenceServer]) -> None:
        wait([in_background(self._unload, server) for server in servers])
        super().close(servers)

    def _write(self, folder: Path) -> None:
        self.setup.sharder.save(folder, "float32")
        self.adapter = f"policy-zoo{folder.name}"

    def _load(self, server: InferenceServer, folder: Path, version: str) -> None:
        assert self.adapter is not None
        self._unload(server)
        self._loaded[server.url] = self.adapter
        server.load_adapter(folder, self.adapter)

    def _unload(self, server: InferenceServer) -> None:
        if server.url in self._loaded:
            server.unload_adapter(self._loaded.pop(server.url))
