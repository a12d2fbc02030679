"""DPO (arXiv 2305.18290) and its relatives."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from algos import Algorithm, Batch, UserError, flag
from rollout import Completion, DropRow, Encoder, Group, Row

if TYPE_CHECKING:
    from torch import Tensor

LossType = Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down", "sigmoid_norm", "sft"]


@dataclass(kw_only=True)
class DPO(Algorithm):
    """Direct Preference Optimization, on rows with a prompt, a `chosen` and a `rejected` answer."""

    whole_groups = True
    headline = ("loss", "rewards/accuracies", "rewards/margins")

    beta: float = flag(
        0.1, "The higher, the closer the policy stays to the reference", above=0, minimum=1e-12, maximum=10**6
    )
    loss_type: list[LossType] = flag(["sigmoid"], "The loss, or several to add up")
    loss_weights: list[float] | None = flag(
        None, "A weight for each loss; by default 1", minimum=-(10**6), maximum=10**6
    )
    label_smoothing: float = flag(0.0, "For `robust`: the share of pairs that are mislabelled", minimum=0, below=0.5)
    max_length: int | None = flag(1024, "Answers are cut so that prompt and answer fit; `none` is off", minimum=2)
    chosen_column: str = flag("chosen", "The better answer's column")
    rejected_column: str = flag("rejected", "The worse answer's column")
    precompute_ref_log_probs: bool = flag(False, "Run the reference over all rows first, then free it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise UserError(f"--loss_weights needs one value for each --loss_type: {' '.join(self.loss_type)}.")
        if self.label_smoothing and "robust" not in self.loss_type:
            warnings.warn("--label_smoothing has no effect without --loss_type robust.", stacklevel=3)

    def encode(self, row: Row, encoder: Encoder) -> Group:
        prompt, texts = row.prompt_and_answers(self.chosen_column, self.rejected_column)
        prompt_ids, (chosen, rejected) = encoder.completions(prompt, texts)
        if chosen.ids == rejected.ids:
            raise DropRow("chosen and rejected are identical")
        room = None if self.max_length is None else self.max_length - len(prompt_ids)
        if room is not None and room < 1:
            raise DropRow(f"the prompt alone fills --max_length {self.max_length}")
        if chosen.ids[:room] == rejected.ids[:room]:
            raise DropRow(f"chosen and rejected are identical within --max_length {self.max_length}")
        return Group(prompt_ids, [_cut(chosen, room), _cut(rejected, room)], prompt=prompt)

    def normalizers(self, groups: Sequence[Group]) -> dict[str, float]:
        chosen_tokens = sum(sum(group.completions[0].mask) for group in groups)
        return super().normalizers(groups) | {"chosen_tokens": chosen_tokens}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        logps = batch.logps.sum(-1).view(-1, 2)  # [pairs, 2]: chosen, rejected
        log_ratios = (batch.logps - batch.ref_logps).sum(-1).view(-1, 2)
        chosen, rejected = (self.beta * log_ratios).unbind(-1)  # [pairs]: the implicit rewards
        margin = chosen - rejected
        mean_log_ratios = log_ratios / batch.lengths.view(-1, 2)
        token_margin = mean_log_ratios[:, 0] - mean_log_ratios[:, 1]
        pairs = batch.totals["groups"]
        flipped = self.label_smoothing

        losses = {
            "sigmoid": _logistic(margin),
            "hinge": (1 - margin).relu(),
            "ipo": (token_margin - 1 / (2 * self.beta)) ** 2,
            "robust": ((1 - flipped) * _logistic(margin) - flipped * _logistic(-margin)) / (1 - 2 * flipped),
            "apo_zero": (-chosen).sigmoid() + rejected.sigmoid(),
            "apo_down": chosen.sigmoid() + (-margin).sigmoid(),
            "sigmoid_norm": _logistic(self.beta * token_margin),
            "sft": -logps[:, 0] * pairs / batch.totals["chosen_tokens"],  # a mean over tokens, not pairs
        }
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        loss = margin.new_zeros(())
        for name, weight in zip(self.loss_type, weights, strict=True):
            loss = loss + weight * losses[name]

        per_pair = {
            "loss": loss,
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": margin,
            "rewards/accuracies": margin > 0,
            "logps/chosen": logps[:, 0],
            "logps/rejected": logps[:, 1],
        }
        return {name: values.sum() / pairs for name, values in per_pair.items()}


def _cut(answer: Completion, length: int | None) -> Completion:
    if length is None or len(answer.ids) <= length:
        return answer
    return Completion(answer.ids[:length], answer.mask[:length], finished=False)


def _logistic(margin: Tensor) -> Tensor:
    """-log sigmoid(margin), without overflow."""
    return (-margin).logaddexp(margin.new_zeros(()))


if __name__ == "__main__":
    DPO.main()
