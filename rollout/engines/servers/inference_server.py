"""One inference server's routes, as an abstract class that each engine fills in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from transformers import AutoConfig

from rollout.engines.sample_requests import SampleRequest
from rollout.engines.servers.server_client import ServerClient
from rollout.groups import Completion
from rollout.interface import Sampling, Setup
from sharding import UserError

# The fields of the config in which the served model has to equal the policy.
_ARCHITECTURE_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)


@dataclass(frozen=True, kw_only=True)
class ServerTraits:
    """How a server was started.

    Attributes:
        dtype: The name of its weights' dtype, such as "bfloat16". All of a run's servers have the same.
        untempered: Whether its log-probs are at temperature 1, whatever it samples at. All have the same.
        takes_adapters: Whether it can load a LoRA adapter.
        takes_nccl: Whether it can receive weights by NCCL.
    """

    dtype: str
    untempered: bool
    takes_adapters: bool = False
    takes_nccl: bool = False


class ServerSample(NamedTuple):
    """A completion, and the version of the weights that sampled it. If the reply has none, the server is asked."""

    completion: Completion
    weight_version: str | None = None


class InferenceServer(ABC):
    """A connection to one server, in its engine's dialect. Threads may share it.

    It keeps nothing that matters, as a new one is made for each weight update and each batch. Its methods raise what
    `ServerClient` raises. A RunError from any but `sample` costs the run only this server.

    Args:
        url: The server's address.
        timeout: Seconds to wait for a response.
        connections: How many connections to keep open.

    Attributes:
        engine: The engine's name, for messages.
        probe_route: A cheap GET route, which is answered only if the server is up.
        initial_version: The weight version of a server that has just started.
        adapter_flag: The server's flag that lets it load adapters, for messages.
    """

    engine: ClassVar[str]
    probe_route: ClassVar[str]
    initial_version: ClassVar[str] = "default"
    adapter_flag: ClassVar[str] = "--enable-lora"

    def __init__(self, url: str, timeout: float, connections: int = 1) -> None:
        self.client = ServerClient(self.engine, url, timeout, connections)
        self.url = self.client.url

    @abstractmethod
    def check(self, setup: Setup) -> ServerTraits:
        """How the server was started. Raises UserError if that does not suit the run. No policy is loaded yet."""

    @classmethod
    def check_sampling(cls, sampling: Sampling, traits: ServerTraits) -> None:
        """Raise UserError unless servers with these `traits` can sample with `sampling`. Each batch calls it."""
        return

    @abstractmethod
    def sample(self, request: SampleRequest) -> ServerSample:
        """Sample one completion, and wait for it."""

    def abort(self) -> None:
        """End this connection's unanswered `sample` calls on the server, if breaking their sockets does not.

        It is called after `close`, so it has to use `client.try_post`.
        """
        return

    @abstractmethod
    def weight_version(self) -> str:
        """The label of the server's weights. It lasts only as long as the server's process."""

    @abstractmethod
    def set_weight_version(self, version: str) -> None:
        """Change that label, and nothing else."""

    @abstractmethod
    def load_weights(self, folder: Path, version: str) -> None:
        """Load all weights from the safetensors files in `folder`. The label is `version` already, and has to stay."""

    @abstractmethod
    def load_base_weights(self, version: str) -> None:
        """Load the model that the server was started with again. The label is `version` already, and has to stay."""

    @abstractmethod
    def load_adapter(self, folder: Path, name: str) -> None:
        """Load the PEFT adapter in `folder`, under a `name` that the server does not have."""

    @abstractmethod
    def unload_adapter(self, name: str) -> None:
        """Unload the adapter `name`, with `client.try_post`: the server may be down, or not have it."""

    @abstractmethod
    def flush_cache(self) -> bool:
        """Clear the prefix cache, and return whether that worked. It does not while requests are running."""

    def close(self) -> None:
        """Break the connection, and with it the calls that other threads have open."""
        self.client.close()

    def check_model(self, setup: Setup, model: str, context_length: int, context_flag: str) -> None:
        """Raise UserError unless the served `model` has the policy's architecture, and a long enough context.

        Args:
            setup: The Rollout's.
            model: The name or path that the server was started with.
            context_length: The most tokens that the server takes in a prompt and its completion together.
            context_flag: The server's flag that sets this length.
        """
        if context_length < setup.longest:
            raise UserError(
                f"{self.client.title} takes {context_length} tokens, and this run has up to {setup.longest}. "
                f"Raise its {context_flag}, or lower --max_completion_length."
            )
        try:
            served = AutoConfig.from_pretrained(model, local_files_only=True, trust_remote_code=False)
        except (OSError, ValueError):
            return  # its files are on another machine, so a wrong model shows only in a sync or in its log-probs
        for field in _ARCHITECTURE_FIELDS:
            found = getattr(served.get_text_config(), field, None)
            expected = getattr(setup.config.get_text_config(), field, None)
            if found != expected:
                raise UserError(
                    f"{self.client.title} serves another model, {model}: its {field} is {found}, and the policy's is "
                    f"{expected}. Start it on the policy's model."
                )
