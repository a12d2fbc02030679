"""What the user sees while a run goes on."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from transformers.utils import logging as transformers_logging

log = logging.getLogger("policy_zoo")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record), file=sys.stderr)


@contextmanager
def terminal(rank: int) -> Iterator[None]:
    """Send our log to standard error, unless the program has set logging up, and hide transformers' own bars.

    Every rank has the same to say, so only the first says it.
    """
    handler, level, bars = _AboveTheBar(), log.level, transformers_logging.is_progress_bar_enabled()
    if not log.hasHandlers():
        log.addHandler(handler)
    log.setLevel(logging.ERROR if rank else level or logging.INFO)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        if bars:
            transformers_logging.enable_progress_bar()


def summary(metrics: Mapping[str, Any], names: Sequence[str]) -> str:
    return ", ".join(f"{name.rpartition('/')[2]} {metrics[name]:.4g}" for name in names if name in metrics)
