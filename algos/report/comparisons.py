"""A run's main metrics before and after training: on each held-out set, or else on its first and last batches."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean

from algos.base.reward_statistics import ClusteredMean, stderr_metric
from algos.outputs.held_out_sets import unscored_rows
from algos.outputs.jsonl_logs import COMPLETIONS, EVAL_SCORES
from algos.report.change import Change, Comparison, Estimate
from algos.report.findings import WINDOW
from algos.report.log_reader import Line, RunLog, pass_at_names, values
from algos.report.sample_reader import rows_of_step

TRAINING_ROWS = "the training rows"
# The metrics besides the rewards and the loss, each with its title.
MAIN_METRICS = {
    "completions/mean_length": "Tokens in a sample",
    "episodes/mean_turns": "Turns in an episode",
    "tools/call_frequency": "Tool calls in an episode",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
    "accuracy": "Accuracy",
    "margin": "Margin",
    "mean_token_accuracy": "Token accuracy",
    "critic/explained_variance": "Variance that the critic explains",
}
_LOSS = {"loss": "Loss"}
_SHARES_OF_PAIRS = ("rewards/accuracies", "accuracy")  # each row counts as 0 or 1
_OTHER_COVERAGE = 0.1  # a change in the share of samples that a function scores, from which a finding says so


@dataclass(frozen=True)
class _Side:
    """The start or the end of a run.

    Attributes:
        lines: Its steps' metrics, or its evaluation's without their prefix.
        means: The rewards' scores in independent clusters, by metric, as far as the logs have them.
        counts_samples: Whether those are the samples' own scores, and not the batches' means.
    """

    lines: list[Line]
    means: dict[str, ClusteredMean] = field(default_factory=dict)
    counts_samples: bool = True

    @property
    def functions(self) -> list[str]:
        """The reward functions that gave a score."""
        return self._names_in(r"rewards/(.+)/mean")

    @property
    def all_functions(self) -> list[str]:
        """Also those that gave none, in the order of `--reward_funcs`."""
        return self._names_in(r"rewards/(.+)/failures") or self.functions

    def coverage(self, function: str) -> float | None:
        """The share of the samples with a reward that `function` has scored, if that is known."""
        own = self.means.get(f"rewards/{function}/mean")
        total = self.means.get("reward")
        return own.count / total.count if own and total and self.counts_samples else None

    def estimate(self, metric: str) -> Estimate | None:
        """The mean of `metric`, with the standard error that the metrics alone tell."""
        logged = values(self.lines, metric)
        if not logged:
            return None
        errors = values(self.lines, stderr_metric(metric))
        deviation = values(self.lines, stderr_metric(metric).removesuffix("stderr") + "std")
        rows = values(self.lines, "rows")
        if metric in _SHARES_OF_PAIRS and len(logged) == len(rows) == 1 and rows[0] > 1 and 0 <= logged[0] <= 1:
            errors = [math.sqrt(logged[0] * (1 - logged[0]) / (rows[0] - 1))]
        if len(logged) == 1 and (errors or deviation == [0]):
            return Estimate(logged[0], errors[0] if errors else 0.0)
        return Estimate(fmean(logged))

    def _names_in(self, pattern: str) -> list[str]:
        matches = (re.fullmatch(pattern, key) for line in self.lines for key in line)
        return list(dict.fromkeys(match[1] for match in matches if match))


def comparisons(record: RunLog) -> list[Comparison]:
    """One for each held-out set that `record` has evaluated twice. Without any, one for its training rows."""
    found = []
    for set_name in record.held_out_sets:
        compared = record.compared_evaluations(set_name)
        if len(compared) == 2:
            found.append(_on_held_out_rows(record, set_name, *compared))
    return [comparison for comparison in found or _on_training_rows(record) if comparison.changes]


def held_out_title(set_name: str) -> str:
    """What a heading calls the held-out set `set_name`."""
    return f'the held-out set "{set_name}"' if set_name else "the held-out rows"


def _on_held_out_rows(record: RunLog, set_name: str, first: Line, last: Line) -> Comparison:
    early, late = (_saved_scores(record, set_name, evaluation["step"]) for evaluation in (first, last))
    before = _evaluation_side(first, early)
    after = _evaluation_side(last, late)
    changes = _changes(record, before, after, late.get("settings", {}).get("reward_weights"))

    clusters = "prompts" if "eval_reward" in last else "rows"
    if "eval_rows" in last:
        clusters = f"{last['eval_rows']} {clusters}"
    if before.means and after.means and early["checksum"] == late["checksum"]:
        clusters += ", paired for the change"
    notes = _notes_on_errors(changes, clusters) + _notes_on_missing_scores(before, after)
    notes += [f"At step {line['step']}, {unscored_rows(line)}." for line in (first, last) if unscored_rows(line)]
    if first.get("eval_rewards/accuracies") == 0 == first.get("eval_rewards/margins"):
        notes.append("The policy starts as its own reference, with every margin 0. So compare the accuracy with 0.5.")
    if record.best:
        notes.append(_note_on_the_best(record, record.best))
    return Comparison(
        rows=held_out_title(set_name),
        basis=f"steps {first['step']} and {last['step']}",
        step=last["step"],
        changes=changes,
        notes=notes,
        differences=_changed_conditions(early, late) + _changed_functions(before, after),
    )


def _saved_scores(record: RunLog, set_name: str, step: int) -> Line:
    """The evaluation's line in eval_scores.jsonl. It is empty for a run of the first release."""
    return next(rows_of_step(record.folder / EVAL_SCORES, step, set_name), {})


def _evaluation_side(evaluation: Line, saved: Line) -> _Side:
    line = {name.removeprefix("eval_"): value for name, value in evaluation.items()}
    means = {}
    for metric, clusters in saved.get("scores", {}).items():
        mean = ClusteredMean({(saved["checksum"], index): (total, count) for index, total, count in clusters})
        # An algorithm's own `evaluate` may report on only some of its samples, or on other values.
        if values([line], metric) and math.isclose(mean.mean, line[metric], abs_tol=1e-9):
            means[metric] = mean
    return _Side([line], means)


def _on_training_rows(record: RunLog) -> list[Comparison]:
    best = record.best
    steps = [line for line in record.steps if not best or line["step"] <= best["step"]]  # those of the final model
    batches = _batches(steps)
    count = min(WINDOW, len(batches) // 2)
    if count == 0:
        return []
    windows = (batches[:count], batches[-count:])
    by_prompt = [_means_by_prompt(record, window) for window in windows]
    has_prompts = all(means and len(means["reward"].clusters) > 1 for means in by_prompt)
    before, after = (
        _Side(list(chain(*window)), means if has_prompts else _means_by_batch(window), counts_samples=has_prompts)
        for window, means in zip(windows, by_prompt, strict=True)
    )
    changes = _changes(record, before, after, weights=None)
    unit = "steps" if len(batches) == len(steps) else "batches"
    notes = _notes_on_errors(changes, "prompts" if has_prompts else "batches") + _notes_on_missing_scores(before, after)
    if any(values(steps, "dynamic_sampling/replaced_groups")):
        notes.append("These are only the groups that dynamic sampling kept, which can hide a gain.")
    if best:
        notes.append(f"They end at step {best['step']}, which the final model is from.")
    return [
        Comparison(
            rows=TRAINING_ROWS,
            basis=f"the first and the last {count} {unit}" if count > 1 else "the first and the last batch",
            step=steps[-1]["step"],
            changes=changes,
            notes=notes,
            differences=_changed_functions(before, after),
        )
    ]


def _batches(steps: list[Line]) -> list[list[Line]]:
    """The `steps` that trained on each batch. They all repeat its samples' metrics, which count only once."""
    by_samples = defaultdict(list)
    for step in steps:
        by_samples[step.get("num_tokens", step["step"]), step.get("reward")].append(step)
    return list(by_samples.values())


def _means_by_prompt(record: RunLog, batches: list[list[Line]]) -> dict[str, ClusteredMean]:
    """The rewards in `batches`, with a cluster for each row of the data. Empty unless all their samples are logged."""
    scores: dict[str, dict[Hashable, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for first_step, *_ in batches:
        rewards = []
        for sample in rows_of_step(record.folder / COMPLETIONS, first_step["step"]):
            row = json.dumps([sample.get("id"), sample.get("prompt")])
            rewards += values([sample], "reward")
            scores["reward"][row].append(sample.get("reward"))
            for name, score in sample.get("rewards", {}).items():
                scores[f"rewards/{name}/mean"][row].append(score)
        if not (rewards and math.isclose(fmean(rewards), first_step.get("reward") or 0, abs_tol=1e-9)):
            return {}
    means = {metric: ClusteredMean.of(by_row) for metric, by_row in scores.items()}
    return {metric: mean for metric, mean in means.items() if mean.clusters}


def _means_by_batch(batches: list[list[Line]]) -> dict[str, ClusteredMean]:
    """The rewards in `batches`, with each batch's mean as one observation."""
    firsts = [batch[0] for batch in batches]
    metrics = ["reward", *(f"rewards/{name}/mean" for name in _Side(firsts).functions)]
    means = {metric: ClusteredMean.of({step["step"]: values([step], metric) for step in firsts}) for metric in metrics}
    return {metric: mean for metric, mean in means.items() if mean.clusters}


def _changes(record: RunLog, before: _Side, after: _Side, weights: dict[str, float] | None) -> list[Change]:
    """The change in each main metric that both sides have."""

    def changes_in(titles: dict[str, str]) -> list[Change]:
        return list(filter(None, (_change(metric, title, before, after) for metric, title in titles.items())))

    chances = pass_at_names({f"eval_{name}": value for name, value in after.lines[-1].items()})
    main = _reward_changes(before, after, weights or _configured_weights(record, after.all_functions))
    main += changes_in({name: name for name in chances} | MAIN_METRICS)
    # A loss on preferences is best read through the accuracy, and a policy gradient's says nothing.
    if record.learns_from_rewards or values(after.lines, "rewards/accuracies"):
        return main or changes_in(_LOSS)
    return changes_in(_LOSS) + main


def _reward_changes(before: _Side, after: _Side, weights: dict[str, float]) -> list[Change]:
    found = []
    for name in after.functions:
        weight = weights.get(name, 1.0)
        title = f"Reward from {name}" + (f" (weight {weight:g})" if weight < 0 else "")
        change = _change(f"rewards/{name}/mean", title, before, after)
        if change:
            found.append(replace(change, is_reward=True, function=name, weight=weight * (after.coverage(name) or 1)))
    total = _change("reward", "Weighted sum of rewards" if found else "Reward", before, after)
    if total is None:
        return found
    if len(found) == 1 and (found[0].before.value, found[0].after.value) == (total.before.value, total.after.value):
        return [replace(total, name=found[0].name, is_reward=True)]  # the sum would only repeat its one part
    return [*found, replace(total, is_reward=True)]


def _change(metric: str, title: str, before: _Side, after: _Side) -> Change | None:
    if metric in before.means and metric in after.means:
        return Change.of_clusters(title, before.means[metric], after.means[metric])
    early = before.estimate(metric)
    late = after.estimate(metric)
    if early is None or late is None:
        return None
    if early.stderr is None or late.stderr is None:
        return Change(name=title, before=early, after=late)
    prompts = min(values(before.lines + after.lines, "rows"), default=Change.clusters)
    stderr = math.hypot(early.stderr, late.stderr)
    return Change(name=title, before=early, after=late, stderr=stderr, clusters=max(2, int(prompts)))


def _configured_weights(record: RunLog, functions: list[str]) -> dict[str, float]:
    weights = record.config.get("reward_weights") or []
    return dict(zip(functions, weights, strict=True)) if len(weights) == len(functions) else {}


def _changed_conditions(early: Line, late: Line) -> list[str]:
    """How two evaluations differ by their lines in eval_scores.jsonl."""
    if not (early and late):
        return []
    differences = [] if early["checksum"] == late["checksum"] else ["the rows changed"]
    for name, value in early["settings"].items():
        if late["settings"].get(name) != value:
            differences.append(f"{name} went from {json.dumps(value)} to {json.dumps(late['settings'].get(name))}")
    return differences


def _changed_functions(before: _Side, after: _Side) -> list[str]:
    one_sided = sorted({*before.functions} ^ {*after.functions})
    differences = [f"only one side has scores from {', '.join(one_sided)}"] if one_sided else []
    for name, (early, late) in _partial_coverages(before, after).items():
        if abs(late - early) >= _OTHER_COVERAGE:
            differences.append(f"the share of samples that {name} scored went from {early:.0%} to {late:.0%}")
    return differences


def _partial_coverages(before: _Side, after: _Side) -> dict[str, tuple[float, float]]:
    """For each function that gave None for some samples, the share that it scored on each side."""
    partial = {}
    for name in after.functions:
        early = before.coverage(name)
        late = after.coverage(name)
        if early and late and min(early, late) < 1:
            partial[name] = (early, late)
    return partial


def _notes_on_missing_scores(before: _Side, after: _Side) -> list[str]:
    notes = [
        f"The mean of {name} is over the samples that it scored: {early:.0%} before and {late:.0%} after."
        for name, (early, late) in _partial_coverages(before, after).items()
    ]
    silent = [name for name in after.all_functions if name not in before.functions + after.functions]
    return [*notes, f"There is no score from {', '.join(silent)}."] if silent else notes


def _note_on_the_best(record: RunLog, best: Line) -> str:
    return (
        f"The final model is from step {best['step']}, the best by {record.config['metric_for_best_model']}. "
        "The rows that chose it can flatter it."
    )


def _notes_on_errors(changes: list[Change], clusters: str) -> list[str]:
    rewards = [change for change in changes if change.is_reward]
    notes = []
    if any(change.after.stderr is not None for change in changes):
        notes.append(f"± is the standard error over {clusters}.")
    if any(change.stderr is None for change in rewards):
        notes.append("A figure without ± has too few prompts in the logs for a standard error.")
    return notes
