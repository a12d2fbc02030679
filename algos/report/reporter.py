"""The callback that logs findings, keeps report.html up to date, and prints the final summary."""

from __future__ import annotations

import logging
import time
from pathlib import Path

from algos.base.callback import Callback
from algos.outputs.atomic_writes import is_own
from algos.outputs.jsonl_logs import RESULTS
from algos.report.findings import FindingDetector
from algos.report.log_reader import REPORT, REPORT_MARK, Line, RunLog
from algos.report.summary import Summary, note_on_the_loss
from algos.report.waits import Waits

log = logging.getLogger("policy_zoo")

# The wait between two reports is this many seconds, or this many times as long as the last one took if that is more.
REFRESH = 20


class Reporter(Callback):
    """Warns of each finding when it is made, redraws report.html now and then, and logs a summary at the end.

    Args:
        folder: The run's output folder, which already has its config.
        steps: The number of steps that the run will have in all, which is 0 if it only evaluates.
        draws: Whether to write report.html.
    """

    def __init__(self, folder: Path, steps: int, draws: bool) -> None:
        self.folder = folder
        self.steps = steps
        self.draws = draws
        record = RunLog.open(folder)
        self._detector = FindingDetector(record.config, steps, record.rows)
        self._next_draw_time = time.monotonic() + REFRESH
        if is_own(folder / REPORT, REPORT_MARK) and not record.steps:  # left by the run that this one replaces
            (folder / REPORT).unlink()

    def on_step(self, metrics: Line) -> None:
        for finding in self._detector.add_step(metrics):
            log.warning("%s", finding)
        self._draw_if_due()

    def on_evaluate(self, metrics: Line) -> None:
        for finding in self._detector.add_evaluation(metrics):
            log.warning("%s", finding)
        self._draw_if_due()

    def on_end(self, output_dir: Path) -> None:
        self.draw()
        record = RunLog.open(output_dir)
        summary = Summary.of(record)
        lines = [str(figures) for figures in (*summary.comparisons, *summary.measurements)]
        lines += [str(finding) for finding in summary.findings]
        if record.trains and not summary.comparisons:
            lines.append("There is no before and after, which takes two batches or two evaluations.")
        note = note_on_the_loss(record)
        if note:
            lines.append(note)
        waits = Waits.of(record)
        if waits and waits.advice:
            lines += [waits.evidence, waits.advice]
        if record.trains:
            lines += [f"Found at step {finding.step}: {finding.title}." for finding in self._detector.found.values()]
            lines.append(f"The model is in {output_dir}.")
        else:
            lines.append(f"The results are in {output_dir / RESULTS}.")
        if self.draws:
            lines.append(f"The report is {output_dir / REPORT}.")
        log.info("\n".join(lines))

    def draw(self, planned: int | None = None) -> None:
        """Write report.html now. `planned` is the total number of steps, if the run is still going on.

        A report that cannot be written is no reason to stop training, so a failure only turns the report off.
        """
        if not self.draws:
            return
        started = time.monotonic()
        try:
            from algos.report.html_report import write_report  # it imports matplotlib

            write_report(self.folder / REPORT, [RunLog.open(self.folder)], planned)
        except Exception as error:
            self.draws = False
            log.warning("There will be no report: %s. Draw it later with python -m algos.report.", error)
        finished = time.monotonic()
        self._next_draw_time = finished + REFRESH * max(1, finished - started)

    def _draw_if_due(self) -> None:
        if time.monotonic() >= self._next_draw_time:
            self.draw(self.steps)
