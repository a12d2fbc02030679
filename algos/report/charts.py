"""Drawing the report's curves as SVG.

Titles and legends are left to the HTML page, which escapes them, so that an SVG holds no text of the user's.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from algos.base.reward_statistics import stderr_metric
from algos.outputs.held_out_sets import unscored_rows
from algos.report.log_reader import Line, RunLog, has_critic, pass_at_names, values

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
MOST_POINTS = 300  # in one curve
_FEW_POINTS = 12  # a curve with fewer gets a marker at each


class Curve(NamedTuple):
    """The `points`, as (step, value), and a standard error for each if they have `errors`."""

    points: list[tuple[float, float]]
    errors: list[float] | None = None


class _ChartSpec(NamedTuple):
    title: str
    pattern: str  # each metric whose name matches gets a curve, and the pattern's group is that curve's label
    note: str  # how to read the chart
    suits: Callable[[RunLog], bool] = lambda _: True  # whether a run gets its curves
    hides_zeros: bool = False  # leave the chart out if all its curves stay at 0


def _learns_from_rewards(record: RunLog) -> bool:
    return record.learns_from_rewards


def _minimizes_a_loss(record: RunLog) -> bool:
    return not record.learns_from_rewards


def _has_parts(record: RunLog) -> bool:
    """Whether the reward is a sum of several functions. A single one's chart would repeat the reward's."""
    return len({name for row in record.steps for name in row if re.fullmatch(r"rewards/.+/mean", name)}) > 1


_BARS = "Any bar is ± one standard error."
_CHARTS = (
    _ChartSpec(
        "Loss",
        r"((?:eval_)?loss)",
        "It should fall. If the held-out loss rises while the other falls, the model is overfitting.",
        _minimizes_a_loss,
    ),
    _ChartSpec("Held-out reward by function", r"eval_rewards/(.+)/mean", f"Before weighting. {_BARS}", _has_parts),
    _ChartSpec("Training reward by function", r"rewards/(.+)/mean", "Before weighting.", _has_parts),
    _ChartSpec("Held-out reward", r"eval_(reward)", f"The same rows each time. {_BARS}"),
    _ChartSpec(
        "Training reward", r"(reward|greedy_reward)", "It should rise. Each step has other prompts, so it is noisy."
    ),
    _ChartSpec("pass@k", r"eval_(pass@\d+)", "The share of held-out prompts with a right sample among k."),
    _ChartSpec("Accuracy", r"((?:eval_)?accuracy)", "The share of pairs in which the chosen answer scores higher."),
    _ChartSpec("Scores", r"(margin|mean_reward)", "The margin should rise. The mean may drift without harm."),
    _ChartSpec("Token accuracy", r"((?:eval_)?mean_token_accuracy)", "How often the likeliest token is the right one."),
    _ChartSpec("Preference accuracy", r"((?:eval_)?rewards/accuracies)", "The share of pairs whose margin is above 0."),
    _ChartSpec(
        "Margins", r"rewards/(margins|chosen|rejected)", "The margin should rise, and chosen should not fall far."
    ),
    _ChartSpec("KL", r"(kl)", "The distance from the reference. It should rise slowly."),
    _ChartSpec("Entropy", r"(entropy)", "For each token. Near 0, the model gives a prompt only one answer."),
    _ChartSpec("Critic", r"critic/(explained_variance)", "At 1 it predicts the returns, and at 0 only their mean."),
    _ChartSpec("Parts of the loss", r"loss/(.+)", "A critic's value loss should fall."),
    _ChartSpec(
        "Clipping",
        r"clip_ratio/(region_mean|value)",
        "The share of tokens whose update was clipped.",
        hides_zeros=True,  # as with one update on each batch
    ),
    _ChartSpec("Length", r"completions/(mean|max)_length", "Tokens in a sample."),
    _ChartSpec("Turns", r"episodes/(mean|max)_turns", "The assistant's turns in an episode."),
    _ChartSpec("Tool calls", r"tools/(call_frequency)", "Calls in an episode, with those that failed."),
    _ChartSpec(
        "Failed tool calls", r"tools/(failure_frequency)", "The share that was malformed or raised.", hides_zeros=True
    ),
    _ChartSpec(
        "Episodes that ended early",
        r"episodes/ended/(?!done)(.+)",
        "The share that reached a limit, or whose environment hung or raised.",
        hides_zeros=True,
    ),
    _ChartSpec("Cut observations", r"episodes/(cut_observations)", "In each step's episodes.", hides_zeros=True),
    _ChartSpec(
        "Wasted samples",
        r"(frac_reward_zero_std|completions/clipped_ratio)",
        "The share of truncated samples and, where samples are compared, of groups with equal rewards.",
    ),
    _ChartSpec(
        "Removed by importance weights",
        r"sampling/(frac_removed_tokens)",
        "The share of trained tokens that were masked or weighted near 0.",
        hides_zeros=True,
    ),
    _ChartSpec(
        "Gradient norm", r"((?:critic/)?grad_norm)", "Before clipping. At 0, that step had nothing to learn from."
    ),
    _ChartSpec(
        "Loss", r"((?:eval_)?loss)", "When a model learns from rewards, this can stay at 0.", _learns_from_rewards
    ),
)
_SPEED_CHARTS = (
    _ChartSpec("Time by phase", r"(?!wait/)(.+)_time", "Seconds in each step."),
    _ChartSpec(
        "Waiting",
        r"wait/(.+)_time",
        "Seconds that the trainer waited in each step. In sampler_idle, the servers waited.",
        lambda record: any(values(record.steps, "sampling_time")),
    ),
    _ChartSpec("Throughput", r"perf/(tokens_per_second)", "Prompt and completion tokens, over the full step's time."),
    _ChartSpec("Matmul rate", r"perf/(mfu)", "The update's FLOP/s, as a share of the devices' matmul rate (MFU)."),
    _ChartSpec("Peak memory", r"perf/(peak_memory_gb)", "GB in the rank that used most, since the process began."),
)


@dataclass(frozen=True)
class Chart:
    """One chart, ready for the page.

    Attributes:
        title: Its heading.
        note: A sentence or two on how to read it.
        svg: The `<svg>` element.
        legend: The label and the colour of each curve.
        is_of_speed: Whether it shows time or memory, and not what the model learns.
    """

    title: str
    note: str
    svg: str
    legend: list[tuple[str, str]]
    is_of_speed: bool = False


def draw_charts(runs: dict[str, RunLog]) -> Iterator[Chart]:
    """Each chart for which there is data, with the curves of all `runs`, which are given by name."""
    yield from _pass_at_k_chart({name: record for name, record in runs.items() if not record.trains})
    for spec in (*_CHARTS, *_SPEED_CHARTS):
        curves: dict[str, Curve] = {}
        for run_name, record in runs.items():
            prefix = f"{run_name}: " if len(runs) > 1 else ""
            if record.trains and spec.suits(record):
                curves |= {prefix + label: curve for label, curve in _curves(record, spec.pattern)}
        if curves and not (spec.hides_zeros and _is_flat_zero(curves.values())):
            legend = list(zip(curves, cycle(COLOURS)))
            caveats = _unscored_caveats(runs) if spec.pattern.startswith("eval_") else []
            is_of_speed = spec in _SPEED_CHARTS
            svg = _draw_svg(curves.values(), starts_at_zero=is_of_speed)
            yield Chart(spec.title, " ".join([spec.note, *caveats]), svg, legend, is_of_speed)


def _is_flat_zero(curves: Iterable[Curve]) -> bool:
    return not any(value for curve in curves for _, value in curve.points)


def _pass_at_k_chart(runs: dict[str, RunLog]) -> Iterator[Chart]:
    """pass@k over k, for `runs` that only evaluate, unless that would be a single point."""
    curves: dict[str, Curve] = {}
    for run_name, record in runs.items():
        for set_name, (*_, evaluation) in record.held_out_sets.items():
            names = pass_at_names(evaluation)
            if names:
                label = f"{run_name}: {set_name}" if set_name else run_name
                curves[label] = Curve([(int(name.partition("@")[2]), evaluation[f"eval_{name}"]) for name in names])
    if sum(len(curve.points) for curve in curves.values()) > 1:
        note = "The share of prompts with a right sample among k."
        yield Chart("pass@k", note, _draw_svg(curves.values(), "k"), list(zip(curves, cycle(COLOURS))))


def _unscored_caveats(runs: dict[str, RunLog]) -> Iterator[str]:
    """A sentence for each run whose evaluations lack some scores, about the one that lacks most."""
    for run_name, record in runs.items():
        incomplete = [line for lines in record.held_out_sets.values() for line in lines if unscored_rows(line)]
        if incomplete:
            worst = max(incomplete, key=lambda evaluation: evaluation["eval_unscored_rows"])
            prefix = f"{run_name}: " if len(runs) > 1 else ""
            yield f"{prefix}Up to {unscored_rows(worst)}, at step {worst['step']}."


def _curves(record: RunLog, pattern: str) -> Iterator[tuple[str, Curve]]:
    """The label and the curve of each metric whose name matches `pattern`, in training and on each held-out set."""
    yield from _curves_in(record.steps, record, pattern)
    for set_name, evaluations in record.held_out_sets.items() if "eval_" in pattern else ():
        for label, curve in _curves_in(evaluations, record, pattern):
            yield f"{set_name}: {label}" if set_name else label, curve


def _curves_in(rows: list[Line], record: RunLog, pattern: str) -> Iterator[tuple[str, Curve]]:
    metrics = dict.fromkeys(metric for row in rows for metric in row)
    # Equal rewards waste a group only if its samples are judged against each other.
    is_alone = record.config.get("num_generations") == 1 and "greedy_reward" not in metrics
    if is_alone or not record.learns_from_rewards or any(map(has_critic, rows[:1])):
        metrics.pop("frac_reward_zero_std", None)
    for metric in metrics:
        match = re.fullmatch(pattern, metric)
        if not match:
            continue
        points = _points(rows, metric)
        errors = [error for _, error in _points(rows, stderr_metric(metric))]
        has_bars = len(errors) == len(points) < _FEW_POINTS
        is_unused_phase = metric.endswith("_time") and all(seconds == 0 for _, seconds in points)
        if points and not is_unused_phase:
            yield match[1], Curve(points, errors if has_bars else None)


def _points(rows: list[Line], metric: str) -> list[tuple[float, float]]:
    """A metric's curve. In a long run each point is the mean of several steps, to stay within `MOST_POINTS`."""
    rows = [row for row in rows if values([row], metric)]
    rows_per_point = max(1, math.ceil(len(rows) / MOST_POINTS))
    buckets = (rows[start : start + rows_per_point] for start in range(0, len(rows), rows_per_point))
    return [(fmean(values(bucket, "step")), fmean(values(bucket, metric))) for bucket in buckets]


def _draw_svg(curves: Iterable[Curve], x_label: str = "step", starts_at_zero: bool = False) -> str:
    with rc_context({"svg.fonttype": "none", "font.size": 9, "text.usetex": False}):
        figure = Figure(figsize=(4.2, 2.3))
        axes = figure.add_axes((0.14, 0.19, 0.83, 0.72))
        for curve, colour in zip(curves, cycle(COLOURS)):
            steps, heights = zip(*curve.points, strict=True)
            marker = "o" if len(steps) < _FEW_POINTS else ""
            axes.plot(steps, heights, color=colour, linewidth=1.3, marker=marker, markersize=4)
            if curve.errors:
                axes.errorbar(steps, heights, curve.errors, fmt="none", color=colour, elinewidth=1, capsize=3)
        if starts_at_zero:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.set_xlabel(x_label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        file = io.StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", metadata=no_metadata)
    document = file.getvalue()
    return document[document.index("<svg") :]  # without the XML prolog, as it goes inside an HTML page
