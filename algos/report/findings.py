"""What has gone wrong with a run, in plain words and with the setting to change."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from algos.report.record import Line, values

WINDOW = 10  # steps that a finding rests on, or all of a shorter run's


@dataclass(frozen=True)
class Finding:
    step: int
    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}"


class Watch:
    """Is shown each step's metrics in turn, and makes each finding once, at the first step that bears it out."""

    def __init__(self, config: dict[str, Any], steps: int, rows: Iterable[Line] = ()) -> None:
        self.config = config
        self.found: dict[str, Finding] = {}
        self._early: list[Line] = []
        self._recent: deque[Line] = deque(maxlen=max(2, min(WINDOW * (config.get("num_iterations") or 1), steps)))
        for row in rows:
            self.see(row)

    def see(self, row: Line) -> list[Finding]:
        self._early += [row] * (len(self._early) < WINDOW // 2)
        self._recent.append(row)
        if len(recent := list(self._recent)) != self._recent.maxlen:
            return []
        rules = {
            "Nothing is being learned": self._no_variance,
            "Most samples are cut off": self._truncated,
            "Entropy has collapsed": self._collapsed,
            "The KL has run away": self._far_from_the_reference,
            "Gradients are exploding": self._exploding,
            "Both answers are becoming less likely": self._both_falling,
        }
        texts = {title: rule(recent) for title, rule in rules.items() if title not in self.found}
        new = {title: Finding(row["step"], title, text) for title, text in texts.items() if text}
        self.found |= new
        return list(new.values())

    def _no_variance(self, recent: list[Line]) -> str | None:
        if not all(row.get("frac_reward_zero_std") == 1 and row.get("frac_zero_advantage", 1) == 1 for row in recent):
            return None
        last = recent[-1]
        if last.get("reward") is None:
            cause = "No reward function gave a score. Try them with --check."
        elif last.get("frac_identical_samples") == 1:
            cause = "A prompt's samples are all the same. Raise --temperature, or loosen --top_k and --top_p."
        elif (cut := last.get("completions/clipped_ratio", 0)) > 0.5:
            cause = (
                f"{cut:.0%} of the samples were cut off, perhaps before their answer. Raise --max_completion_length."
            )
        else:
            cause = (
                f"The mean reward is {last['reward']:.3g}: the task is too hard or too easy, or the reward does not "
                "find the answer. Try it with --check, and read completions.jsonl."
            )
        return f"for {len(recent)} steps, every group's rewards were equal. {cause}"

    def _truncated(self, recent: list[Line]) -> str | None:
        if (cut := fmean(values(recent, "completions/clipped_ratio") or [0])) <= 0.5:
            return None
        return (
            f"{cut:.0%} of the samples in {len(recent)} steps reached the limit before they ended. Unless that is "
            f"meant, raise --max_completion_length from {self.config.get('max_completion_length')}."
        )

    def _collapsed(self, recent: list[Line]) -> str | None:
        before, now = values(self._early, "entropy"), values(recent, "entropy")[-3:]
        if "reward" not in recent[-1] or not before:
            return None
        # Identical samples are skipped, so a sudden collapse leaves no entropy in the log.
        first, *last = (row.get("frac_identical_samples", 0) for row in (self._early[0], *recent[-3:]))
        if now and median(now) < min(0.1, before[0] / 5):
            sign = f"it fell from {before[0]:.2g} to {median(now):.2g} for each token"
        elif first < 0.5 and min(last) == 1:
            sign = f"it began at {before[0]:.2g} for each token, and now each prompt's samples are all the same"
        else:
            return None
        return (
            f"{sign}, so the model has all but stopped exploring. If the reward is still too low, lower "
            "--learning_rate, or raise --beta or --temperature."
        )

    def _far_from_the_reference(self, recent: list[Line]) -> str | None:
        if (kl := median(values(recent, "kl")[-3:] or [0])) <= 1:
            return None
        return (
            f"it is {kl:.2g}, so the policy is far from its reference and may be exploiting the reward. Read its "
            f"samples, and raise --beta from {self.config.get('beta')} or lower --learning_rate."
        )

    def _exploding(self, recent: list[Line]) -> str | None:
        norms = [row for row in recent if "grad_norm" in row]
        usual, now = [x for x in values(self._early, "grad_norm") if x], median(values(norms, "grad_norm")[-3:] or [0])
        if broken := len(norms) - len(values(norms, "grad_norm")):
            sign = f"{broken} of {len(recent)} steps gave NaN or inf"
        elif usual and now > 10 * median(usual):
            sign = f"their norm rose from {median(usual):.2g} to {now:.2g}"
        else:
            return None
        anchor = "" if self.config.get("beta") else " With --beta 0 nothing holds the policy back: try 0.04."
        clip = "" if self.config.get("max_grad_norm") else ", and set --max_grad_norm 1"
        return f"{sign}. Lower --learning_rate{clip}.{anchor}"

    def _both_falling(self, recent: list[Line]) -> str | None:
        beta = self.config.get("beta") or 1
        chosen, rejected = (median(values(recent, f"rewards/{x}")[-3:] or [0]) / beta for x in ("chosen", "rejected"))
        if max(chosen, rejected) > -2:
            return None
        return (
            f"the chosen ones' log-probs fell by {-chosen:.2g} and the rejected ones' by {-rejected:.2g}, so "
            "probability is going to texts that are neither. Lower --learning_rate, raise --beta, or use "
            "--loss_type sigmoid sft."
        )
