"""The run's critic: a second trained model, in a Sharder of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from rollout import LogProbPath, MicroBatch
from sharding import Sharder


@dataclass(frozen=True)
class TrainedCritic:
    """A `Critic` that is loaded.

    Attributes:
        sharder: Its `policy` is the critic, and its optimizer the critic's.
        path: How its values are computed.
        learning_rate: A function from a step's number to its learning rate.
    """

    sharder: Sharder
    path: LogProbPath
    learning_rate: Callable[[int], float]

    def values(self, microbatch: MicroBatch) -> Tensor:
        """[completion tokens]. The value before each token."""
        return replace(microbatch, path=self.path).score(self.sharder.policy).logps

    def step(self, number: int) -> float:
        """Take the optimizer step of step `number`, unless the gradient is not finite. Returns the gradient's norm."""
        return self.sharder.step(self.learning_rate(number))
