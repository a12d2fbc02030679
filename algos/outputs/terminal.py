"""What the user sees in the terminal while a run goes on."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from transformers.utils import logging as transformers_logging

from algos.base.reward_statistics import stderr_metric
from algos.outputs.held_out_sets import split_by_set, unscored_rows
from sharding import printable

log = logging.getLogger("policy_zoo")

_PLAIN_PREFIX = re.compile(r"^(completions|episodes|rewards|perf)/")  # the rest says enough, unlike in `loss/value`


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


def _make_printable(record: logging.LogRecord) -> bool:
    """A filter on the logger and not on our handler, so that it also covers the handlers of the user's program."""
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


@contextmanager
def terminal_logging(rank: int) -> Iterator[None]:
    """Send our log to standard error, unless the program has set logging up, and hide transformers' progress bars.

    Every rank has the same to say, so only rank 0 says it.
    """
    handler = _AboveProgressBar()
    previous_level = log.level
    had_progress_bars = transformers_logging.is_progress_bar_enabled()
    if not log.hasHandlers():
        log.addHandler(handler)
    log.addFilter(_make_printable)
    log.setLevel(logging.ERROR if rank > 0 else previous_level or logging.INFO)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.removeFilter(_make_printable)
        log.setLevel(previous_level)
        if had_progress_bars:
            transformers_logging.enable_progress_bar()


def format_metrics(metrics: Mapping[str, Any], names: Sequence[str]) -> str:
    """One line with those of `names` that are in `metrics`, and then any pass@k, which only an evaluation has."""
    parts = []
    for name in dict.fromkeys([*names, *(name for name in metrics if name.startswith("pass@"))]):
        if name in metrics:
            error = metrics.get(stderr_metric(name))
            short_name = _PLAIN_PREFIX.sub("", name).removesuffix("/mean")
            parts.append(f"{short_name} {metrics[name]:.4g}" + ("" if error is None else f" ± {round(error, 12):.2g}"))
    return ", ".join(parts)


def log_evaluation(row: dict[str, Any], headline: Sequence[str]) -> None:
    """A line for each held-out set in the evaluation `row`, with its `headline` metrics and each of several rewards."""
    for set_name, line in split_by_set(row).items():
        metrics = {name.removeprefix("eval_"): value for name, value in line.items()}
        rewards = [name for name in metrics if re.fullmatch(r"rewards/.+/mean", name)]
        figures = format_metrics(metrics, [*headline[:1], *(rewards if len(rewards) > 1 else []), *headline[1:]])
        subject = f"Evaluation on {set_name}" if set_name else "Evaluation"
        unscored = unscored_rows(line)
        if unscored:
            log.warning("%s at step %d: %s (%s)", subject, row["step"], figures, unscored)
        else:
            log.info("%s at step %d: %s", subject, row["step"], figures)
