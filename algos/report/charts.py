"""The report's curves. Names go beside a chart as HTML, so that an SVG holds no text of the user's."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from algos.report.record import Line, Record, values

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
MOST_POINTS = 300
# A title, the metrics as a pattern whose group names a line, and how to read it.
SUBJECTS = (
    ("Reward", r"(reward|greedy_reward)", "It should rise. Each step has other prompts, so it is noisy."),
    ("Evaluation", r"eval_(reward|rewards/accuracies|loss)", "The same held-out rows each time."),
    ("Reward by function", r"rewards/(.+)/mean", "Before weighting."),
    ("Evaluation by function", r"eval_rewards/(.+)/mean", "Before weighting."),
    ("Preference accuracy", r"rewards/(accuracies)", "The share of pairs whose margin is above 0."),
    ("Margins", r"rewards/(margins|chosen|rejected)", "The margin should rise, and chosen should not fall far."),
    ("KL", r"(kl)", "The distance from the reference. It should rise slowly."),
    ("Entropy", r"(entropy)", "For each token. Near 0, a prompt's samples are all alike."),
    ("Length", r"completions/(mean|max)_length", "Tokens in a sample."),
    ("Wasted samples", r"(frac_reward_zero_std|completions/clipped_ratio)", "Groups with equal rewards; cut samples."),
    ("Gradient norm", r"(grad_norm)", "Before clipping. At 0, that step had nothing to learn from."),
    ("Loss", r"(loss)", "When a model learns from its own samples, this can stay at 0."),
    ("Time by phase", r"(.+)_time", "Seconds in each step."),
    ("Throughput", r"perf/(tokens_per_second)", "Prompt and completion tokens, over the whole step's time."),
    ("Matmul rate", r"perf/(mfu)", "The update's share of what the devices can multiply."),
    ("Peak memory", r"perf/(peak_memory_gb)", "GB in the fullest rank, since the process began."),
)


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    svg: str
    legend: list[tuple[str, str]]  # names and colours


def charts(runs: dict[str, Record]) -> Iterator[Chart]:
    for title, pattern, note in SUBJECTS:
        lines: dict[str, list[tuple[float, float]]] = {}
        for run, record in runs.items():
            rows = record.evaluations if pattern.startswith("eval_") else record.steps
            for name in dict.fromkeys(name for row in rows for name in row):
                if (match := re.fullmatch(pattern, name)) and (points := _points(rows, name)):
                    is_idle = name.endswith("_time") and not any(y for _, y in points)
                    lines |= {} if is_idle else {f"{run}: " * (len(runs) > 1) + match[1]: points}
        if lines:
            yield Chart(title, note, _draw(list(lines.values())), list(zip(lines, cycle(COLOURS))))


def _points(rows: list[Line], name: str) -> list[tuple[float, float]]:
    """In a long run, each is the mean of several steps."""
    rows = [row for row in rows if values([row], name)]
    size = max(1, -(-len(rows) // MOST_POINTS))
    parts = (rows[start : start + size] for start in range(0, len(rows), size))
    return [(fmean(values(part, "step")), fmean(values(part, name))) for part in parts]


def _draw(lines: Sequence[list[tuple[float, float]]]) -> str:
    with rc_context({"svg.fonttype": "none", "font.size": 9, "text.usetex": False}):
        figure = Figure(figsize=(4.2, 2.3))
        axes = figure.add_axes((0.14, 0.19, 0.83, 0.72))
        for points, colour in zip(lines, cycle(COLOURS)):
            axes.plot(*zip(*points, strict=True), color=colour, linewidth=1.3, marker="o" * (len(points) < 12), ms=4)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.set_xlabel("step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
