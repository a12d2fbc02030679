"""Whether a run is learning: its main metrics before and after training."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from algos.report.findings import WINDOW
from algos.report.log_reader import Line, RunLog, values

# Metrics, each with its title in the summary.
_MAIN_METRICS = {
    "reward": "Reward",
    "completions/mean_length": "Tokens in a sample",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
}
_FALLBACK_METRICS = {"loss": "Loss"}  # for an algorithm that logs none of those


@dataclass(frozen=True)
class Change:
    """How one metric moved over a run.

    Attributes:
        name: The metric's title.
        before: Its value at the start.
        after: Its value at the end.
        basis: Which rows and steps the two values come from, in words.
    """

    name: str
    before: float
    after: float
    basis: str

    def __str__(self) -> str:
        return f"{self.name}: {self.before:.4g} before, {self.after:.4g} after ({self.basis})"


def changes(record: RunLog) -> list[Change]:
    """How the main metrics in `record` moved: between two evaluations, or else between the first and last steps."""
    if len(record.evaluations) > 1:
        first = record.evaluations[0]
        last = record.best or record.evaluations[-1]
        basis = f"held out, steps {first['step']} and {last['step']}"
        for evaluation in filter(unscored_rows, (first, last)):
            basis += f"; at step {evaluation['step']}, {unscored_rows(evaluation)}"
        return _compare([first], [last], prefix="eval_", basis=basis)

    count = min(WINDOW, len(record.steps) // 2)
    if count == 0:
        return []
    basis = f"training rows, the first and the last {count} steps" if count > 1 else "training rows, one step each"
    return _compare(record.steps[:count], record.steps[-count:], prefix="", basis=basis)


def unscored_rows(evaluation: Line) -> str | None:
    """In words, how many held-out rows lack a score in the figures of `evaluation`. None if all have theirs."""
    count = evaluation.get("eval_unscored_rows")
    return f"{count} of {evaluation['eval_rows']} rows not fully scored" if count else None


def _compare(early: list[Line], late: list[Line], prefix: str, basis: str) -> list[Change]:
    """The change in the mean of each metric that both sides have, under its name with `prefix`."""

    def changes_in(titles: dict[str, str]) -> list[Change]:
        found = []
        for metric, title in titles.items():
            before = values(early, prefix + metric)
            after = values(late, prefix + metric)
            if before and after:
                found.append(Change(title, fmean(before), fmean(after), basis))
        return found

    return changes_in(_MAIN_METRICS) or changes_in(_FALLBACK_METRICS)


def note_on_the_loss(record: RunLog) -> str | None:
    """A warning not to judge the run in `record` by its loss, if it learns from rewards. Otherwise None."""
    if not values(record.steps[:WINDOW], "reward"):
        return None
    return "The loss does not show progress here, and can stay at 0 while the model learns. Watch the reward."
