"""A run's main metrics before and after training: on each held-out set, or else on its first and last batches."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from statistics import fmean

from algos.base.reward_statistics import ClusteredMean, stderr_metric
from algos.outputs.held_out_sets import unscored_rows
from algos.outputs.jsonl_logs import COMPLETIONS, EVAL_SCORES
from algos.report.change import Change, Comparison, Estimate
from algos.report.findings import WINDOW
from algos.report.log_reader import Line, RunLog, pass_at_names, values
from algos.report.sample_reader import rows_starting_with

TRAINING_ROWS = "the training rows"
# The metrics besides the rewards and the loss, each with its title.
MAIN_METRICS = {
    "completions/mean_length": "Tokens in a sample",
    "rewards/accuracies": "Preference accuracy",
    "rewards/margins": "Reward margin",
    "accuracy": "Accuracy",
    "margin": "Margin",
    "mean_token_accuracy": "Token accuracy",
    "critic/explained_variance": "Variance that the critic explains",
}
_LOSS = {"loss": "Loss"}
_SHARES_OF_PAIRS = ("rewards/accuracies", "accuracy")  # each row counts as 0 or 1
# What an evaluation's scores depend on besides the policy, as eval_scores.jsonl has it.
_CONDITIONS = {
    "temperature": "the temperature",
    "max_completion_length": "--max_completion_length",
    "reward_weights": "the rewards' weights",
}


@dataclass(frozen=True)
class _Side:
    """The start or the end of a run.

    Attributes:
        lines: Its steps' metrics, or its evaluation's without their prefix.
        means: The rewards' scores in independent clusters, by metric, as far as the logs have them.
    """

    lines: list[Line]
    means: dict[str, ClusteredMean] = field(default_factory=dict)

    @property
    def functions(self) -> list[str]:
        """The reward functions that gave a score."""
        names = [match[1] for line in self.lines for key in line if (match := re.fullmatch(r"rewards/(.+)/mean", key))]
        return list(dict.fromkeys(names))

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
    changes = _changes(record, before, after, late.get("reward_weights"))

    differences = _changed_functions(before, after)
    is_paired = bool(before.means and after.means) and early["prompts"] == late["prompts"]
    if early and late:
        if early["prompts"] != late["prompts"]:
            differences.append("the prompts changed")
        differences += [
            f"{words} went from {json.dumps(early[name])} to {json.dumps(late[name])}"
            for name, words in _CONDITIONS.items()
            if early[name] != late[name]
        ]
    prompts = (
        f"{last['eval_rows']} {'prompts' if 'eval_reward' in last else 'rows'}" if "eval_rows" in last else "prompts"
    )
    notes = _note_on_errors(changes, f"{prompts}, paired for the change" if is_paired else prompts)
    notes += [f"At step {line['step']}, {unscored_rows(line)}." for line in (first, last) if unscored_rows(line)]
    if first.get("eval_rewards/accuracies") == 0 == first.get("eval_rewards/margins"):
        notes.append("The policy starts as its own reference, with every margin 0. So compare the accuracy with 0.5.")
    return Comparison(
        rows=held_out_title(set_name),
        basis=f"steps {first['step']} and {last['step']}",
        step=last["step"],
        changes=changes,
        notes=notes,
        differences=differences,
    )


def _saved_scores(record: RunLog, set_name: str, step: int) -> Line:
    """The evaluation's line in eval_scores.jsonl. It is empty for a run of the first release."""
    return next(rows_starting_with(record.folder / EVAL_SCORES, {"step": step, "set": set_name}), {})


def _evaluation_side(evaluation: Line, saved: Line) -> _Side:
    line = {name.removeprefix("eval_"): value for name, value in evaluation.items()}
    means = {}
    for metric, clusters in saved.get("scores", {}).items():
        mean = ClusteredMean({(saved["prompts"], index): (total, count) for index, total, count in clusters})
        # An algorithm's own `evaluate` may report on only some of its samples, or on other values.
        if values([line], metric) and math.isclose(mean.mean, line[metric], abs_tol=1e-9):
            means[metric] = mean
    return _Side([line], means)


def _on_training_rows(record: RunLog) -> list[Comparison]:
    batches = _batches(record.steps)
    count = min(WINDOW, len(batches) // 2)
    if count == 0:
        return []
    windows = (batches[:count], batches[-count:])
    by_prompt = [_means_by_prompt(record, window) for window in windows]
    has_prompts = all(means and len(means["reward"].clusters) > 1 for means in by_prompt)
    before, after = (
        _Side([step for batch in window for step in batch], means if has_prompts else _means_by_batch(window))
        for window, means in zip(windows, by_prompt, strict=True)
    )
    changes = _changes(record, before, after, weights=None)
    unit = "steps" if len(batches) == len(record.steps) else "batches"
    return [
        Comparison(
            rows=TRAINING_ROWS,
            basis=f"the first and the last {count} {unit}" if count > 1 else "the first and the last batch",
            step=record.steps[-1]["step"],
            changes=changes,
            notes=_note_on_errors(changes, "prompts" if has_prompts else "batches"),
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
        for sample in rows_starting_with(record.folder / COMPLETIONS, {"step": first_step["step"]}):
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
    main = _reward_changes(before, after, weights or _configured_weights(record, after.functions))
    main += changes_in({name: name for name in chances} | MAIN_METRICS)
    # A loss on preferences is best read through the accuracy, and a policy gradient's says nothing.
    if record.learns_from_rewards or values(after.lines, "rewards/accuracies"):
        return main or changes_in(_LOSS)
    return changes_in(_LOSS) + main


def _reward_changes(before: _Side, after: _Side, weights: dict[str, float]) -> list[Change]:
    found = []
    for name in after.functions:
        change = _change(f"rewards/{name}/mean", f"Reward from {name}", before, after)
        if change:
            found.append(replace(change, is_reward=True, function=name, weight=weights.get(name, 1.0)))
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


def _changed_functions(before: _Side, after: _Side) -> list[str]:
    one_sided = sorted({*before.functions} ^ {*after.functions})
    return [f"only one side has scores from {', '.join(one_sided)}"] if one_sided else []


def _note_on_errors(changes: list[Change], clusters: str) -> list[str]:
    rewards = [change for change in changes if change.is_reward]
    notes = []
    if any(change.after.stderr is not None for change in changes):
        notes.append(f"± is the standard error over {clusters}.")
    if any(change.stderr is None for change in rewards):
        notes.append("A figure without ± has too few prompts in the logs for a standard error.")
    return notes
