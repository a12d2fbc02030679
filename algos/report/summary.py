"""What the terminal, the report and the model card all say of a run's result."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from algos.base.reward_statistics import stderr_metric
from algos.outputs.held_out_sets import unscored_rows
from algos.report.change import Comparison, Estimate
from algos.report.comparisons import MAIN_METRICS, comparisons
from algos.report.findings import Finding
from algos.report.log_reader import Line, RunLog, pass_at_names, values
from algos.report.reward_findings import reward_findings


@dataclass(frozen=True)
class Measurement:
    """One result on rows that were evaluated only once.

    Attributes:
        name: The metric's title.
        value: Its value as text, with any standard error.
        basis: What it was measured on, in words.
    """

    name: str
    value: str
    basis: str

    def __str__(self) -> str:
        return f"{self.name}: {self.value}" + (f" ({self.basis})" if self.basis else "")


@dataclass(frozen=True)
class Summary:
    """A run's result.

    Attributes:
        comparisons: Its main metrics before and after training.
        measurements: Those of the held-out sets that have no "before".
        findings: What has to be said about the comparisons.
    """

    comparisons: list[Comparison]
    measurements: list[Measurement]
    findings: list[Finding]

    @classmethod
    def of(cls, record: RunLog) -> Summary:
        """The summary of the run in `record`, as far as that has come."""
        compared = comparisons(record)
        measurements: list[Measurement] = []
        for set_name in record.held_out_sets:
            first, *last = record.compared_evaluations(set_name)
            if not last:
                measurements += _measurements(record, set_name, first)
        return cls(compared, measurements, reward_findings(compared, record.learns_from_rewards))


def note_on_the_loss(record: RunLog) -> str | None:
    """A warning not to judge the run in `record` by its loss, if it learns from rewards. Otherwise None."""
    if not record.learns_from_rewards:
        return None
    return "The loss does not show progress here, and can stay at 0 while the model learns. Watch the rewards."


def _measurements(record: RunLog, set_name: str, evaluation: Line) -> Iterator[Measurement]:
    def measured(metric: str, title: str, basis: str) -> Iterator[Measurement]:
        errors = values([evaluation], f"eval_{stderr_metric(metric)}")
        when = f"held out, step {evaluation['step']}" if record.trains else ""
        for value in values([evaluation], f"eval_{metric}"):
            name = f"{title} on {set_name}" if set_name else title
            yield Measurement(name, str(Estimate(value, *errors)), "; ".join(filter(None, [when, basis])))

    rows = unscored_rows(evaluation) or (f"{evaluation['eval_rows']} rows" if "eval_rows" in evaluation else "")
    if evaluation.get("eval_dropped_rows"):
        rows += f", and {evaluation['eval_dropped_rows']} more were dropped"
    if values([evaluation], "eval_reward_stderr"):
        rows += "; ± is the standard error"
    if not record.learns_from_rewards:
        yield from measured("loss", "Loss", "")
    yield from measured("reward", "Reward", rows)
    if not record.trains and not values([evaluation], "eval_reward"):
        yield Measurement(f"Reward on {set_name}" if set_name else "Reward", "none", rows)

    judge = record.config.get("pass_reward") or "the first reward"
    basis = f"right if {judge} is at least {record.config.get('pass_threshold')}"
    if evaluation.get("eval_judged_rows", evaluation.get("eval_rows")) != evaluation.get("eval_rows"):
        basis += f"; only {evaluation['eval_judged_rows']} rows, as it scored no others"
    for name in pass_at_names(evaluation):
        yield from measured(name, name, basis)
    functions = [match[1] for name in evaluation if (match := re.fullmatch(r"eval_rewards/(.+)/mean", name))]
    for name in functions if len(functions) > 1 else []:
        yield from measured(f"rewards/{name}/mean", f"Reward from {name}", "before weighting")
    truncated = f"{evaluation.get('eval_completions/clipped_ratio') or 0:.0%} were cut off"
    for metric, title in MAIN_METRICS.items():
        yield from measured(metric, title, truncated if metric.startswith("completions/") else "")
