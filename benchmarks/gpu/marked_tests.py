"""Running the tests that are marked `gpu`."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.speed.process import Failed, execute
from benchmarks.speed.workloads import Row


def run_tests(rehearse: bool, timeout: float, log: Path) -> Row:
    """How many passed and were skipped. Raises Failed if any failed, or if none passed."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        # One line for each test, so that the log shows how far a run got that was ended.
        command = [sys.executable, "-u", "-m", "pytest", "-m", "gpu", "-v", "-rfEs", "--durations=5"]
        command += ["--continue-on-collection-errors", f"--junitxml={report}"]
        if rehearse:
            command.append("--rehearse-gpu")
        execute(command, timeout, log)
        return count_tests(report)


def count_tests(report: Path) -> Row:
    """From the JUnit report of a run without failures."""
    cases = list(ElementTree.parse(report).iter("testcase"))
    skipped = sum(case.find("skipped") is not None for case in cases)
    if skipped == len(cases):
        raise Failed(f"All {skipped} tests were skipped, so they show nothing.")
    return {"passed": len(cases) - skipped, "skipped": skipped}
