"""DPO (arXiv 2305.18290) and its relatives, SimPO and ORPO among them. The losses are in `algos/losses`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from algos import Algorithm, Batch, Step, flag, losses
from rollout import Encoder, Group, Row

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class DPO(losses.PreferenceLossFlags, Algorithm):
    """Direct Preference Optimization, on rows with a prompt, a `chosen` and a `rejected` answer."""

    whole_groups = True
    headline = ("loss", "rewards/accuracies", "rewards/margins")

    max_length: int | None = flag(1024, "Answers are cut so that prompt and answer fit; `none` is off", minimum=2)
    truncation_mode: Literal["keep_start", "keep_end"] = flag("keep_start", "With keep_end, the prompt's start is cut")
    chosen_column: str = flag("chosen", "The better answer's column")
    rejected_column: str = flag("rejected", "The worse answer's column")
    precompute_ref_log_probs: bool = flag(False, "Run the reference over all rows first, then free it")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.builtin_flags.check_loss_flags()
        if self.precompute_ref_log_probs and self.builtin_flags.is_reference_free:
            warnings.warn("--precompute_ref_log_probs has no effect, as this loss needs no reference.", stacklevel=3)

    @property
    def needs_reference(self) -> bool:
        return self.beta != 0 and not self.builtin_flags.is_reference_free

    @property
    def needs_logits(self) -> bool:
        return self.builtin_flags.use_weighting or type(self).reduce_logits is not DPO.reduce_logits

    def encode(self, row: Row, encoder: Encoder) -> Group:
        keep_end = self.builtin_flags.truncation_mode == "keep_end"
        return losses.encode_pair(row, encoder, self.chosen_column, self.rejected_column, self.max_length, keep_end)

    def collect(self, step: Step) -> list[Group]:
        if "orpo" in self.builtin_flags.loss_type:
            return [losses.with_prompt_in_answers(pair) for pair in step.rows]
        return step.rows

    def normalizers(self, groups: Sequence[Group]) -> dict[str, float]:
        return super().normalizers(groups) | losses.pair_totals(groups)

    def step_statistics(self, groups: Sequence[Group], forward: Callable[[Sequence[Group]], Batch]) -> dict[str, float]:
        if groups and self.builtin_flags.sorts_pairs:
            losses.store_sorted_partners(losses.Pairs(forward(groups), self.builtin_flags))
        if groups and self.builtin_flags.use_weighting and "sft" in self.loss_type:
            return {"mean_pair_weight": float(losses.Pairs(forward(groups), self.builtin_flags).weights.mean())}
        return {}

    def reduce_logits(self, logits: Tensor, **frozen: Tensor) -> dict[str, Tensor]:
        return losses.log_sum_squared_probs(logits)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        pairs = losses.Pairs(batch, self.builtin_flags)
        loss_weights = self.loss_weights or [1.0] * len(self.loss_type)
        loss = batch.logps.new_zeros(())
        for name, loss_weight in zip(pairs.flags.loss_type, loss_weights, strict=True):
            term = losses.PREFERENCE_LOSSES[name](pairs, pairs.flags)  # [pairs]
            if pairs.flags.use_weighting:
                # The sft loss is one mean over tokens, which TRL scales as a whole.
                term = term * (batch.statistics["mean_pair_weight"] if name == "sft" else pairs.weights)
            loss = loss + loss_weight * term

        per_pair = {"loss": loss} | losses.preference_metrics(pairs)
        return {name: values.sum() / batch.totals["groups"] for name, values in per_pair.items()}


if __name__ == "__main__":
    DPO.main()
