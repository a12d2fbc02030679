"""The Sharder interface."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sharding.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, device

    from sharding.model import Model

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Lora:
    """The adapter to train. `None` stands for the default."""

    r: int | None = None
    alpha: int | None = None
    target_modules: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """How the policy is trained. `None` leaves the choice to the device."""

    use_cpu: bool = False
    bf16: bool | None = None
    gradient_checkpointing: bool | None = None
    lora: Lora | None = None
    seed: int = 0
    optim: str = "adamw"
    adam_betas: tuple[float, float] = (0.9, 0.999)
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 0.0


class Sharder(ABC):
    """Holds the policy and its optimizer in some layout, and is the only thing that talks to other ranks.

    Every rank makes the same calls in the same order.
    """

    device: device
    policy: Model
    rank: int = 0
    world_size: int = 1

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def load_policy(self, source: Any) -> None:
        """Make `self.policy` and its optimizer from a Hub id, a folder or a model object."""

    @abstractmethod
    def frozen(self, module: Any) -> Model:
        """Prepare a model that is only ever read. Every such model comes through here."""

    def reference(self) -> Model:
        """The policy as it is now, unchanged by later steps."""
        return self.policy.without_adapter() or self.frozen(self.policy.snapshot())

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add one micro-batch's gradient. `loss` is its share of the step's loss: shares are summed, not averaged."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clip, apply and clear the gradient, and return its norm. A gradient that is not finite is not applied."""

    @abstractmethod
    def zero_grad(self) -> None:
        """Clear the gradient without applying it."""

    @abstractmethod
    def save(self, folder: Path, dtype: str) -> None:
        """Write the policy, or its adapter, as `from_pretrained` reads it."""

    @abstractmethod
    def spread(self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """Run `work` on a share of `items` in each rank. Every rank gets every result, in the order of `items`."""

    @abstractmethod
    def close(self) -> None:
        """Undo what training attached to the policy, which may be the caller's own object."""


def make_sharder(options: Options) -> Sharder:
    """The Sharder for this launch."""
    if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        raise UserError(f"This launch has {ranks} ranks, but this release trains in one process. Start just one.")
    from sharding.single import SingleProcess

    return SingleProcess(options)
