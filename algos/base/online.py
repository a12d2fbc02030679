"""The base of algorithms that learn from the policy's own scored samples."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from algos.base.batch import Batch
from algos.base.sampling_algorithm import SamplingAlgorithm
from algos.base.step import Step
from rollout import Group
from sharding import flag

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class OnlineAlgorithm(SamplingAlgorithm):
    """The base of RL algorithms. Define `advantages`, and it is REINFORCE with that baseline and a KL penalty.

    Attributes:
        needs_greedy: Also decode each prompt greedily, and put that scored completion in `group.greedy`.
    """

    needs_rewards = True
    headline = ("reward", "completions/mean_length", "kl")
    loss_scales_with_advantage = True
    needs_greedy: ClassVar[bool] = False

    mask_truncated_completions: bool = flag(False, "Leave samples that were cut off out of the loss")
    beta: float = flag(0.0, "Weight of the KL penalty; with 0 there is no reference model", minimum=0, maximum=10**6)

    @abstractmethod
    def advantages(self, group: Group) -> list[float]:
        """An advantage for each value in the `rewards` of `group`, in that order. There is at least one."""

    def sample(self, step: Step, rows: list[Group]) -> list[Group]:
        """Sample and score `rows` in `step`, and set the advantages. A completion that no reward scored gets 0."""
        groups = step.sample(rows, self.sampling, self.num_generations, greedy=self.needs_greedy)
        for group in groups:
            for completion in group.completions:
                completion.advantage = 0.0
                if self.mask_truncated_completions and not completion.finished:
                    completion.mask_out()
            scored = [completion for completion in group.completions if completion.reward is not None]
            if scored:
                for completion, advantage in zip(scored, self.advantages(group), strict=True):
                    completion.advantage = float(advantage)
        return groups

    def collect(self, step: Step) -> list[Group]:
        """The rows of `step`, sampled and scored, with their advantages set. An override may change those."""
        return self.sample(step, step.rows)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return self.with_kl(batch, -batch.advantages * batch.logps)

    def reduce(self, batch: Batch, values: Tensor) -> Tensor:
        """Reduce `values`, [completions, tokens], to the share that `batch` has of their mean over the step."""
        return batch.token_mean(values)

    def token_kl(self, batch: Batch) -> Tensor:
        """[completions, tokens]. Each token's term of the KL penalty. By default it is `batch.kl`."""
        return batch.kl

    def with_kl(self, batch: Batch, token_loss: Tensor) -> dict[str, Tensor]:
        """What `loss` returns for `batch`: `token_loss` reduced, plus the KL penalty, and the KL as a metric.

        `token_loss` is [completions, tokens]. Its values outside the mask are ignored.
        """
        if not self.needs_reference:
            return {"loss": self.reduce(batch, token_loss)}
        kl = self.reduce(batch, self.token_kl(batch))
        return {"loss": self.reduce(batch, token_loss) + self.beta * kl, "kl": kl}
