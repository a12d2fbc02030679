"""The Algorithm interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from algos.config.flags import validate
from rollout import Group, Sampling

if TYPE_CHECKING:
    from torch import Tensor

    from algos.base.batch import Batch
    from algos.loop.step import Step
    from rollout.data.encoder import Encoder
    from rollout.data.rows import Row


@dataclass(kw_only=True)
class Algorithm(ABC):
    """A dataclass whose fields are its flags. It says how rows become groups, and what their loss is.

    Its module must not import torch at the top, as the flags are parsed first.
    """

    needs_rewards: ClassVar[bool] = False
    whole_groups: ClassVar[bool] = False  # the loss relates a group's completions, so they share a micro-batch
    headline: ClassVar[tuple[str, ...]] = ("loss",)  # the metrics to show in the terminal
    # With beta 0, a completion whose advantage is 0 adds nothing to the loss, so it need not be computed.
    loss_scales_with_advantage: ClassVar[bool] = False

    # The loop reads these. A subclass that declares one as a field makes it a flag.
    beta = 0.0  # 0: there is no reference
    temperature = 1.0
    num_generations = 1
    num_iterations = 1  # optimizer steps on the same groups
    max_completion_length = 0
    precompute_ref_log_probs = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "loss" in vars(cls) and "loss_scales_with_advantage" not in vars(cls):
            cls.loss_scales_with_advantage = False  # what held for the parent's loss may not hold for this one

    def __post_init__(self) -> None:
        validate(self)

    @property
    def needs_reference(self) -> bool:
        return self.beta != 0

    @property
    def sampling(self) -> Sampling:
        return Sampling(temperature=self.temperature)

    def encode(self, row: Row, encoder: Encoder) -> Group:
        """Tokenize a row. This happens once, before any weights are loaded, and in several threads."""
        prompt = row.prompt
        return Group(encoder.prompt(prompt), prompt=prompt, columns=row.columns)

    def collect(self, step: Step) -> list[Group]:
        """The groups to train on in this step."""
        return step.rows

    def normalizers(self, groups: Sequence[Group]) -> dict[str, float]:
        """What the loss may be divided by, counted over the whole step. `loss` finds them in `batch.totals`."""
        counts = [sum(completion.mask) for group in groups for completion in group.completions]
        return {"groups": len(groups), "sequences": sum(map(bool, counts)), "tokens": sum(counts)}

    @abstractmethod
    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """This micro-batch's share of the step's `loss`, and of any other metrics. The loop adds up the shares."""

    def evaluate(self, step: Step) -> dict[str, float]:
        """Metrics on the held-out `step.rows`, beside those that the step has recorded."""
        return step.measure(self.collect(step))

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> None:
        """Run this algorithm as a command."""
        from algos.config.cli import main

        main(cls, arguments)
