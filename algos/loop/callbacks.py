"""The run's callbacks: the user's, and those that report."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from typing import Any

from algos.base.callback import Callback
from algos.files.outputs import Outputs
from algos.report.hub import Card
from algos.report.live import Reporter
from algos.report.trackers import Tracker
from sharding.launch.ranks import Ranks


@dataclass(frozen=True)
class Callbacks:
    members: Sequence[Callback]
    ranks: Ranks

    def call(self, event: Callable[..., Any], argument: Any) -> bool:
        """Whether any asks to stop. Every rank calls it at once, and gets the answer or the error."""
        return self.ranks.on_first(
            lambda: True in [getattr(member, event.__name__)(copy.copy(argument)) for member in self.members]
        )


@contextmanager
def open_callbacks(own: Sequence[Callback], outputs: Outputs, steps: int, ranks: Ranks) -> Iterator[Callbacks]:
    settings, folder = outputs.settings, outputs.folder
    members: list[Callback] = []

    def start() -> None:
        def on_error(kind: Any, *_: Any) -> None:
            if kind:  # a run that has failed needs its report most
                reporter.draw()

        reporter = Reporter(folder, steps, settings.write_report)
        members.extend([Card([item.name for item in fields(outputs.algorithm)]), reporter])
        for name in dict.fromkeys(settings.report_to or []):
            members.append(cleanup.enter_context(closing(Tracker(name, settings, folder))))
        members.extend(own)
        cleanup.push(on_error)

    with ExitStack() as cleanup:
        ranks.on_first(start)
        yield Callbacks(members, ranks)
