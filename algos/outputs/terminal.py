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

from sharding import printable

log = logging.getLogger("policy_zoo")

_PLAIN_PREFIX = re.compile(r"^(completions|rewards|perf)/")  # the rest says enough, unlike that of `loss/value`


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
            error = metrics.get(f"{name}_stderr")
            short_name = _PLAIN_PREFIX.sub("", name)
            parts.append(f"{short_name} {metrics[name]:.4g}" + ("" if error is None else f" ± {error:.2g}"))
    return ", ".join(parts)
