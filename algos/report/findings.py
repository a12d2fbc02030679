"""Detecting from its metrics what has gone wrong with a run, and saying which setting to change."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from algos.report.log_reader import Line, values

WINDOW = 10  # the latest steps that a finding is based on, or all the steps of a shorter run
_BASELINE_STEPS = WINDOW // 2  # the first steps of a run, which show what is normal for it
_CURRENT_STEPS = 3  # a metric's current value is its median over so many, so that one outlier makes no finding


@dataclass(frozen=True)
class Finding:
    """A problem with a run.

    Attributes:
        step: The first step at which it showed.
        title: The problem in a few words.
        text: The evidence and the remedy, worded to follow the title and a colon.
    """

    step: int
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}"


class FindingDetector:
    """Follows a run's metrics step by step, and makes each finding once, at the first step that shows it.

    Args:
        config: The run's settings.
        steps: The number of steps that the run will have in all.
        rows: The metrics of the steps that are already done.

    Attributes:
        found: The findings so far, by title.
    """

    def __init__(self, config: dict[str, Any], steps: int, rows: Iterable[Line] = ()) -> None:
        self.config = config
        self.found: dict[str, Finding] = {}
        self._baseline: list[Line] = []
        steps_per_batch = config.get("num_iterations") or 1  # these steps all train on the same samples
        window = max(2, min(WINDOW * steps_per_batch, steps))
        self._recent: deque[Line] = deque(maxlen=window)
        for row in rows:
            self.add_step(row)

    def add_step(self, row: Line) -> list[Finding]:
        """Take the next step's metrics, `row`, and return the findings that are new."""
        if len(self._baseline) < _BASELINE_STEPS:
            self._baseline.append(row)
        self._recent.append(row)
        if len(self._recent) != self._recent.maxlen:
            return []

        # Each rule returns its finding's text, or None if the recent steps do not show it.
        rules = {
            "Nothing is being learned": self._no_reward_variance,
            "Most samples are cut off": self._mostly_truncated,
            "Entropy has collapsed": self._entropy_collapse,
            "The KL has run away": self._runaway_kl,
            "Gradients are exploding": self._exploding_gradients,
            "Both answers are becoming less likely": self._both_answers_falling,
        }
        recent = list(self._recent)
        new = []
        for title, rule in rules.items():
            if title in self.found:
                continue
            text = rule(recent)
            if text:
                self.found[title] = Finding(row["step"], title, text)
                new.append(self.found[title])
        return new

    def _no_reward_variance(self, recent: list[Line]) -> str | None:
        for row in recent:
            # Equal rewards still teach something if the baseline comes from outside the group.
            if row.get("frac_reward_zero_std") != 1 or row.get("frac_zero_advantage", 1) != 1:
                return None
        last = recent[-1]
        truncated = last.get("completions/clipped_ratio", 0)
        if last.get("reward") is None:
            cause = "No reward function gave a score. Try them with --check."
        elif last.get("frac_identical_samples") == 1:
            cause = "A prompt's samples are all the same. Raise --temperature, or loosen --top_k and --top_p."
        elif truncated > 0.5:
            cause = (
                f"{truncated:.0%} of the samples were cut off, perhaps before their answer. "
                "Raise --max_completion_length."
            )
        else:
            cause = (
                f"The mean reward is {last['reward']:.3g}: the task is too hard or too easy, or the reward does not "
                "find the answer. Try it with --check, and read completions.jsonl."
            )
        return f"for {len(recent)} steps, every group's rewards were equal. {cause}"

    def _mostly_truncated(self, recent: list[Line]) -> str | None:
        truncated = fmean(values(recent, "completions/clipped_ratio") or [0])
        if truncated <= 0.5:
            return None
        return (
            f"{truncated:.0%} of the samples in {len(recent)} steps reached the limit before they ended. Unless that "
            f"is meant, raise --max_completion_length from {self.config.get('max_completion_length')}."
        )

    def _entropy_collapse(self, recent: list[Line]) -> str | None:
        baseline_entropies = values(self._baseline, "entropy")
        if "reward" not in recent[-1] or not baseline_entropies:
            return None
        initial = baseline_entropies[0]
        current = _current(recent, "entropy")
        has_fallen = bool(values(recent, "entropy")) and current < min(0.1, initial / 5)
        if has_fallen:
            evidence = f"it fell from {initial:.2g} to {current:.2g} for each token"
        elif self._samples_became_identical(recent):
            # Identical samples are not trained on, so a sudden collapse leaves no entropy in the log.
            evidence = f"it began at {initial:.2g} for each token, and now each prompt's samples are all the same"
        else:
            return None
        return (
            f"{evidence}, so the model has all but stopped exploring. If the reward is still too low, lower "
            "--learning_rate, or raise --beta or --temperature."
        )

    def _samples_became_identical(self, recent: list[Line]) -> bool:
        at_first = self._baseline[0].get("frac_identical_samples", 0)
        now = [row.get("frac_identical_samples", 0) for row in recent[-_CURRENT_STEPS:]]
        return at_first < 0.5 and min(now) == 1

    def _runaway_kl(self, recent: list[Line]) -> str | None:
        kl = _current(recent, "kl")
        if kl <= 1:
            return None
        return (
            f"it is {kl:.2g}, so the policy is far from its reference and may be exploiting the reward. Read its "
            f"samples, and raise --beta from {self.config.get('beta')} or lower --learning_rate."
        )

    def _exploding_gradients(self, recent: list[Line]) -> str | None:
        steps_with_norm = sum("grad_norm" in row for row in recent)
        non_finite = steps_with_norm - len(values(recent, "grad_norm"))
        baseline_norms = [norm for norm in values(self._baseline, "grad_norm") if norm != 0]
        current = _current(recent, "grad_norm")
        if non_finite:
            evidence = f"{non_finite} of {len(recent)} steps gave NaN or inf"
        elif baseline_norms and current > 10 * median(baseline_norms):
            evidence = f"their norm rose from {median(baseline_norms):.2g} to {current:.2g}"
        else:
            return None
        clipping_advice = "" if self.config.get("max_grad_norm") else ", and set --max_grad_norm 1"
        beta_advice = "" if self.config.get("beta") else " With --beta 0 nothing holds the policy back: try 0.04."
        return f"{evidence}. Lower --learning_rate{clipping_advice}.{beta_advice}"

    def _both_answers_falling(self, recent: list[Line]) -> str | None:
        # The logged rewards are beta times the change in log-prob from the reference.
        beta = self.config.get("beta") or 1
        chosen = _current(recent, "rewards/chosen") / beta
        rejected = _current(recent, "rewards/rejected") / beta
        if max(chosen, rejected) > -2:
            return None
        return (
            f"the chosen ones' log-probs fell by {-chosen:.2g} and the rejected ones' by {-rejected:.2g}, so "
            "probability is going to texts that are neither. Lower --learning_rate, raise --beta, or use "
            "--loss_type sigmoid sft."
        )


def _current(recent: list[Line], metric: str) -> float:
    """The median of a metric's last few finite values, or 0 if it has none."""
    latest = values(recent, metric)[-_CURRENT_STEPS:]
    return median(latest) if latest else 0
