"""The run's critic: a second trained model, in a Sharder of its own."""

from __future__ import annotations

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
    """

    sharder: Sharder
    path: LogProbPath

    def values(self, microbatch: MicroBatch) -> Tensor:
        """[completion tokens]. The value before each token."""
        return replace(microbatch, path=self.path).score(self.sharder.policy).logps
