"""Calling the run's callbacks: those that report, and the user's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from algos.base.callback import Callback
from algos.outputs.run_directory import RunDirectory
from algos.report.model_card import ModelCard
from algos.report.options import ReportOptions
from algos.report.reporter import Reporter
from algos.report.trackers import Tracker
from sharding import Ranks


@dataclass(frozen=True)
class CallbackList:
    """The `callbacks` live in rank 0, and all `ranks` get their answers and their errors."""

    callbacks: Sequence[Callback]
    ranks: Ranks

    def call(self, event: Callable[..., Any], argument: Any) -> bool:
        """Call the method `event` of each with a copy of `argument`, and say whether any asks to stop."""

        def call_all() -> bool:
            answers = [getattr(callback, event.__name__)(copy.copy(argument)) for callback in self.callbacks]
            return True in answers

        return self.ranks.on_first(call_all)


@contextmanager
def open_callbacks(
    users_callbacks: Sequence[Callback],
    options: ReportOptions,
    directory: RunDirectory,
    steps: int,
    ranks: Ranks,
    logging_steps: int = 1,
) -> Iterator[CallbackList]:
    """Start the model card, the report and the trackers for a run of so many `steps`. The user's come after them."""
    callbacks: list[Callback] = []

    def start(cleanup: ExitStack) -> None:
        reporter = Reporter(directory.folder, steps, options.write_report)
        callbacks.extend([ModelCard(directory.config.algorithm_flags), reporter])
        for name in dict.fromkeys(options.report_to or []):
            tracker = Tracker(name, options, directory.folder, logging_steps)
            callbacks.append(cleanup.enter_context(closing(tracker)))
        callbacks.extend(users_callbacks)

        def draw_after_an_error(error_type: Any, *_: Any) -> None:
            if error_type:  # a run that has failed needs its report most
                reporter.draw()

        cleanup.push(draw_after_an_error)

    with ExitStack() as cleanup:
        ranks.on_first(lambda: start(cleanup))
        yield CallbackList(callbacks, ranks)
