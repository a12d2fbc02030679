"""A run's answer to "is it learning?": its main figures before and after."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from algos.report.findings import WINDOW
from algos.report.record import Record, values

FIGURES = {
    "reward": "Reward",
    "completions/mean_length": "Tokens in a sample",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
}


@dataclass(frozen=True)
class Change:
    name: str
    before: float
    after: float
    basis: str

    def __str__(self) -> str:
        return f"{self.name}: {self.before:.4g} before, {self.after:.4g} after ({self.basis})"


def changes(record: Record) -> list[Change]:
    """On held-out rows if there were two evaluations, or else on the first and the last training steps."""
    if len(record.evaluations) > 1:
        prefix, first, last = "eval_", record.evaluations[:1], [record.best or record.evaluations[-1]]
        basis = f"held out, steps {first[0]['step']} and {last[0]['step']}"
    elif count := min(WINDOW, len(record.steps) // 2):
        prefix, first, last = "", record.steps[:count], record.steps[-count:]
        basis = f"training rows, the first and the last {count} steps" if count > 1 else "training rows, one step each"
    else:
        return []

    def of(figures: dict[str, str]) -> list[Change]:
        sides = {title: (values(first, prefix + name), values(last, prefix + name)) for name, title in figures.items()}
        return [Change(title, fmean(a), fmean(b), basis) for title, (a, b) in sides.items() if a and b]

    return of(FIGURES) or of({"loss": "Loss"})


def about_the_loss(record: Record) -> str | None:
    if not values(record.steps[:WINDOW], "reward"):
        return None
    return "The loss does not show progress here, and can stay at 0 while the model learns. Watch the reward."
