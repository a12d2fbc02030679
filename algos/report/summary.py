"""Whether a run is learning: its main metrics before and after training, or those of its one evaluation."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from statistics import fmean

from algos.report.findings import WINDOW
from algos.report.log_reader import Line, RunLog, pass_at_names, values

# Metrics, each with its title in the summary.
_MAIN_METRICS = {
    "reward": "Reward",
    "completions/mean_length": "Tokens in a sample",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
    "accuracy": "Accuracy",
    "margin": "Margin",
    "mean_token_accuracy": "Token accuracy",
    "critic/explained_variance": "Variance that the critic explains",
}
_LOSS = {"loss": "Loss"}


@dataclass(frozen=True)
class Change:
    """How one metric moved over a run.

    Attributes:
        name: The metric's title.
        before: Its value at the start.
        after: Its value at the end.
        basis: Which rows and steps the two values come from, in words.
        errors: The standard errors of the two in words, if they are known.
    """

    name: str
    before: float
    after: float
    basis: str
    errors: str = ""

    def __str__(self) -> str:
        text = f"{self.name}: {self.before:.4g} before, {self.after:.4g} after ({self.basis})"
        return f"{text}, with {self.errors}" if self.errors else text


@dataclass(frozen=True)
class Measurement:
    """One result of a run that only evaluates.

    Attributes:
        name: The metric's title.
        value: Its value as text, with any standard error.
        basis: What it was measured on, in words.
    """

    name: str
    value: str
    basis: str

    def __str__(self) -> str:
        return f"{self.name}: {self.value} ({self.basis})"


def measurements(record: RunLog) -> list[Measurement]:
    """The results in `record`, if it is a complete run that only evaluates."""
    if record.trains or not record.evaluations:
        return []
    evaluation = record.evaluations[-1]
    found = []

    def add(metric: str, title: str, basis: str) -> None:
        for value in values([evaluation], f"eval_{metric}"):
            errors = "".join(f" ± {error:.2g}" for error in values([evaluation], f"eval_{metric}_stderr"))
            found.append(Measurement(title, f"{value:.4g}{errors}", basis))

    rows = unscored_rows(evaluation) or f"{evaluation.get('eval_rows')} rows"
    if evaluation.get("eval_dropped_rows"):
        rows += f", and {evaluation['eval_dropped_rows']} more were dropped"
    has_error = bool(values([evaluation], "eval_reward_stderr"))
    add("reward", "Reward", f"{rows}; ± is the standard error" if has_error else rows)
    if not found:
        found.append(Measurement("Reward", "none", rows))
    judge = record.config.get("pass_reward") or "the first reward"
    basis = f"right if {judge} is at least {record.config.get('pass_threshold')}"
    if evaluation.get("eval_judged_rows", evaluation.get("eval_rows")) != evaluation.get("eval_rows"):
        basis += f"; only {evaluation['eval_judged_rows']} rows, as it scored no others"
    for name in pass_at_names(evaluation):
        add(name, name, basis)
    functions = [match[1] for name in evaluation if (match := re.fullmatch(r"eval_rewards/(.+)/mean", name))]
    for name in functions if len(functions) > 1 else []:
        add(f"rewards/{name}/mean", f"Reward from {name}", "before weighting")
    truncated = evaluation.get("eval_completions/clipped_ratio") or 0
    add("completions/mean_length", "Tokens in a sample", f"{truncated:.0%} were cut off")
    return found


def changes(record: RunLog) -> list[Change]:
    """How the main metrics in `record` moved: between two evaluations, or else between the first and last steps."""
    if len(record.evaluations) > 1:
        first = record.evaluations[0]
        last = record.best or record.evaluations[-1]
        basis = f"held out, steps {first['step']} and {last['step']}"
        for evaluation in filter(unscored_rows, (first, last)):
            basis += f"; at step {evaluation['step']}, {unscored_rows(evaluation)}"
        found = _compare(record, [first], [last], prefix="eval_", basis=basis)
        return [_with_errors(change, first, last) for change in found]

    count = min(WINDOW, len(record.steps) // 2)
    if count == 0:
        return []
    basis = f"training rows, the first and the last {count} steps" if count > 1 else "training rows, one step each"
    return _compare(record, record.steps[:count], record.steps[-count:], prefix="", basis=basis)


def unscored_rows(evaluation: Line) -> str | None:
    """In words, how many held-out rows lack a score in the figures of `evaluation`. None if all have theirs."""
    count = evaluation.get("eval_unscored_rows")
    return f"{count} of {evaluation['eval_rows']} rows not fully scored" if count else None


def _with_errors(change: Change, first: Line, last: Line) -> Change:
    errors = values([first, last], "eval_reward_stderr")
    if change.name != _MAIN_METRICS["reward"] or len(errors) < 2:
        return change
    return replace(change, errors=f"standard errors {errors[0]:.2g} and {errors[1]:.2g}")


def _compare(record: RunLog, early: list[Line], late: list[Line], prefix: str, basis: str) -> list[Change]:
    """The change in the mean of each main metric that both sides have, under its name with `prefix`."""

    def changes_in(titles: dict[str, str]) -> list[Change]:
        found = []
        for metric, title in titles.items():
            before = values(early, prefix + metric)
            after = values(late, prefix + metric)
            if before and after:
                found.append(Change(title, fmean(before), fmean(after), basis))
        return found

    main = {"reward": _MAIN_METRICS["reward"]} | {name: name for name in pass_at_names(late[-1])} | _MAIN_METRICS
    # A loss on preferences is best read through the accuracy, and a policy gradient's says nothing.
    if record.learns_from_rewards or values(late, f"{prefix}rewards/accuracies"):
        return changes_in(main) or changes_in(_LOSS)
    return changes_in(_LOSS | main)


def note_on_the_loss(record: RunLog) -> str | None:
    """A warning not to judge the run in `record` by its loss, if it learns from rewards. Otherwise None."""
    if not record.learns_from_rewards:
        return None
    return "The loss does not show progress here, and can stay at 0 while the model learns. Watch the reward."
