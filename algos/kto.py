"""KTO (arXiv 2402.01306), and the unpaired form of APO-zero (arXiv 2408.06266)."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from algos import Algorithm, Batch, Step, UserError, flag, losses
from rollout import BadRow, Completion, Encoder, Group, Row

if TYPE_CHECKING:
    from torch import Tensor

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(kw_only=True)
class KTO(Algorithm):
    """Kahneman-Tversky Optimization, on rows with a prompt, a `completion` and a true or false `label`."""

    config_id = "algos.kto"
    headline = ("loss", "rewards/margins", "kl")

    beta: float = flag(0.1, "The higher, the closer the policy stays to the reference", minimum=1e-12, maximum=10**6)
    loss_type: Literal["kto", "apo_zero_unpaired"] = flag("kto", "The loss; apo_zero_unpaired has no KL baseline")
    desirable_weight: float = flag(1.0, "The weight of rows that are labelled true", minimum=0, maximum=10**6)
    undesirable_weight: float = flag(1.0, "The weight of rows that are labelled false", minimum=0, maximum=10**6)
    max_length: int | None = flag(1024, "Answers are cut so that prompt and answer fit; `none` is off", minimum=2)
    completion_column: str = flag("completion", "The answer's column")
    label_column: str = flag("label", "The column that says whether the answer is desirable")
    precompute_ref_log_probs: bool = flag(False, "For apo_zero_unpaired: run the reference first, then free it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precompute_ref_log_probs and self.loss_type == "kto":
            raise UserError("--loss_type kto needs the reference in every step. Drop --precompute_ref_log_probs.")

    def encode(self, row: Row, encoder: Encoder) -> list[Group]:
        is_pair = not row.get(self.completion_column) and (row.get("chosen") or row.get("rejected"))
        labels = [True, False] if is_pair else [self._label(row)]
        prompt, texts = row.prompt_and_answers(*(["chosen", "rejected"] if is_pair else [self.completion_column]))
        if not is_pair and row.layout.prompt is None and isinstance(prompt, str):
            raise BadRow(row.where, "has no prompt. Name its column with --prompt_column.")
        prompt_ids, answers = encoder.completions(prompt, texts)
        room = losses.room_for_answer(prompt_ids, self.max_length)
        groups = []
        for answer, label in zip(answers, labels, strict=True):
            answer = losses.cut_answer(answer, room)
            answer.advantage = 1.0 if label else -1.0
            groups.append(Group(prompt_ids, [answer], prompt=prompt, columns={"label": label}))
        return groups

    def _label(self, row: Row) -> bool:
        label = _LABELS.get(str(row.get(self.label_column)).strip().lower())
        if label is None:
            raise BadRow(row.where, f"needs true, false, 1 or 0 as its {self.label_column!r}; see --label_column.")
        return label

    def review_data(self, rows: Sequence[Group], context_length: int) -> None:
        self.recombined_length = min(self.max_length or context_length, context_length)
        counts = Counter(row.columns["label"] for row in rows)
        desirable = self.desirable_weight * counts[True]
        undesirable = self.undesirable_weight * counts[False]
        if counts[True] != counts[False] and not 0.99 * undesirable <= desirable <= 1.34 * undesirable:
            balanced = self.undesirable_weight * max(1, counts[False]) / max(1, counts[True])  # equation 8 of the paper
            advice = f"Try a --desirable_weight from {balanced:.3g} to {balanced * 4 / 3:.3g}."
            warnings.warn(f"{counts[True]} rows are desirable and {counts[False]} are not. {advice}", stacklevel=2)

    def normalizers(self, groups: Sequence[Group]) -> dict[str, float]:
        counts = Counter("chosen" if group.columns["label"] else "rejected" for group in groups)
        return super().normalizers(groups) | dict(counts)

    def step_statistics(self, groups: Sequence[Group], forward: Callable[[Sequence[Group]], Batch]) -> dict[str, float]:
        """`kl` is the baseline z: the mean log-ratio of each row's prompt with the answer of the row before it."""
        if self.loss_type != "kto":
            return {}
        if len(groups) == 1:
            warnings.warn("In a step of one row, z is that row's own log-ratio. See --prompts_per_step.", stacklevel=1)
        mismatched = []
        for index, group in enumerate(groups):
            answer = losses.cut_answer(groups[index - 1].completions[0], self.recombined_length - len(group.prompt_ids))
            # A new Completion, as log-probs are kept on one, and hold only for its own prompt.
            mismatched.append(replace(group, completions=[Completion(answer.ids, answer.mask)]))
        batch = forward(mismatched)
        return {"kl": (batch.logps - batch.ref_logps).sum(-1).mean().clamp(min=0).item()}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        signs = batch.advantages[:, 0]  # [rows]: 1 if desirable, and otherwise -1
        log_ratios = (batch.logps - batch.ref_logps).sum(-1)  # [rows]
        row_losses = 1 - (self.beta * signs * (log_ratios - batch.statistics.get("kl", 0.0))).sigmoid()
        weighted = (self.desirable_weight * row_losses).where(signs > 0, self.undesirable_weight * row_losses)
        shares = {"loss": weighted.sum() / batch.totals["groups"]}
        for kind, of_kind in (("chosen", signs > 0), ("rejected", signs < 0)):
            if kind in batch.totals:  # a step that has no row of this kind logs nothing for it
                shares[f"rewards/{kind}"] = self.beta * (log_ratios * of_kind).sum() / batch.totals[kind]
                shares[f"logps/{kind}"] = (batch.logps.sum(-1) * of_kind).sum() / batch.totals[kind]
        if "chosen" in batch.totals and "rejected" in batch.totals:
            shares["rewards/margins"] = shares["rewards/chosen"] - shares["rewards/rejected"]
        return shares

    def evaluate(self, step: Step) -> dict[str, float]:
        # Held-out rows are not shuffled. Each prompt's first row goes before any second one, so that neighbours differ.
        seen: Counter[tuple[int, ...]] = Counter()
        turns = {}
        for row in step.rows:
            seen[tuple(row.prompt_ids)] += 1
            turns[row] = seen[tuple(row.prompt_ids)]
        return step.measure(sorted(step.rows, key=turns.__getitem__))


if __name__ == "__main__":
    KTO.main()
