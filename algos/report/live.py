"""Findings, the report and the final summary, while a run goes on."""

from __future__ import annotations

import logging
import time
from pathlib import Path

from algos.base.callback import Callback
from algos.files.disk import is_own
from algos.report.findings import Watch
from algos.report.record import REPORT, REPORT_MARK, Line, Record
from algos.report.summary import about_the_loss, changes

log = logging.getLogger("policy_zoo")

REFRESH = 20  # seconds at least, and so many times as long as a report takes to draw


class Reporter(Callback):
    def __init__(self, folder: Path, steps: int, draws: bool) -> None:
        self.folder, self.steps, self.draws = folder, steps, draws
        record = Record.open(folder)
        self.watch = Watch(record.config, steps, record.steps)
        self._due = time.monotonic() + REFRESH
        if is_own(folder / REPORT, REPORT_MARK) and not record.steps:  # of the run that this one replaces
            (folder / REPORT).unlink()

    def on_step(self, metrics: Line) -> None:
        for finding in self.watch.see(metrics):
            log.warning("%s", finding)
        self.on_evaluate(metrics)

    def on_evaluate(self, metrics: Line) -> None:
        if time.monotonic() >= self._due:
            self.draw(self.steps)

    def on_end(self, output_dir: Path) -> None:
        self.draw()
        record = Record.open(output_dir)
        lines = [*map(str, changes(record)), about_the_loss(record)]
        lines += [f"Found at step {finding.step}: {finding.title}." for finding in self.watch.found.values()]
        lines += [f"The model is in {output_dir}.", f"The report is {output_dir / REPORT}." * self.draws]
        log.info("\n".join(line for line in lines if line))

    def draw(self, planned: int | None = None) -> None:
        """A report that cannot be written is no reason to stop training."""
        if not self.draws:
            return
        started = time.monotonic()
        try:
            from algos.report.page import write_report

            write_report(self.folder / REPORT, [Record.open(self.folder)], planned)
        except Exception as error:
            self.draws = False
            log.warning("There will be no report: %s. Draw it later with python -m algos.report.", error)
        self._due = time.monotonic() + REFRESH * max(1, time.monotonic() - started)
