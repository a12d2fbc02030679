"""Training a Bradley-Terry reward model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from algos import Algorithm, Batch, flag, losses
from rollout import BadRow, DropRow, Encoder, Group, Row

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class RewardModel(Algorithm):
    """A reward model: a sequence classifier that learns to score the `chosen` answer above the `rejected` one."""

    scalar_head = True
    whole_groups = True
    headline = ("loss", "accuracy", "margin")
    flag_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-4}

    max_length: int | None = flag(1024, "Drop and count pairs that have more tokens; `none` is off", minimum=2)
    center_rewards_coefficient: float | None = flag(
        None, "Weight of a penalty that keeps the scores' mean near 0; try 0.01", minimum=0, maximum=10**6
    )
    chosen_column: str = flag("chosen", "The better answer's column")
    rejected_column: str = flag("rejected", "The worse answer's column")

    def encode(self, row: Row, encoder: Encoder) -> Group:
        prompt, texts = row.prompt_and_answers(self.chosen_column, self.rejected_column)
        prompt_ids, (chosen, rejected) = encoder.for_classifier(prompt, texts)
        if chosen.ids == rejected.ids:
            raise DropRow("chosen and rejected are identical")
        chosen.advantage = _margin(row)  # the way to pass a number to `loss`
        group = Group(prompt_ids, [chosen, rejected], prompt=prompt, columns={"margin": chosen.advantage})
        # An answer that is cut may lose just what made it worse.
        if self.max_length is not None and group.length > self.max_length:
            raise DropRow(f"the pair is longer than --max_length {self.max_length}")
        return group

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        scores = batch.values.sum(-1)  # [completions], as each mask has only the last token
        chosen, rejected = scores.view(-1, 2).unbind(-1)  # [pairs]
        required_margin = batch.advantages[::2, 0]
        loss = losses.neg_log_sigmoid(chosen - rejected - required_margin)
        if self.center_rewards_coefficient:
            loss = loss + self.center_rewards_coefficient * (chosen + rejected) ** 2

        per_pair = {
            "loss": loss,
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "mean_reward": (chosen + rejected) / 2,
        }
        return {name: values.sum() / batch.totals["groups"] for name, values in per_pair.items()}


def _margin(row: Row) -> float:
    """The row's optional `margin`: by how much the chosen answer should win."""
    value = row.get("margin")
    try:
        margin = 0.0 if value in (None, "") else float(value)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRow(row.where, f"has {value!r} as its 'margin', which is no number.")
    return margin


if __name__ == "__main__":
    RewardModel.main()
